//! Recognises this crate's own types behind serde's generic parameters.
//!
//! serde's data model can lend bytes but cannot share them, so a tensor that went through it would
//! be copied. Our serializer and deserializer compare type ids instead, and move a recognised value
//! whole. The comparisons fold away at compile time. `typeid` ignores lifetimes, so each cast below
//! has to argue that they are right.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ptr;

use serde::de::Visitor;

use crate::ext::{ExtRef, ExtVisitor, Pair};
use crate::tensor::triple::{TensorVisitor, Triple};
use crate::value::ValueVisitor;
use crate::{Ext, Tensor, Value};

#[inline(always)]
pub(crate) fn same<A: ?Sized, B: ?Sized>() -> bool {
    typeid::of::<A>() == typeid::of::<B>()
}

#[inline(always)]
pub(crate) fn tensor<T: ?Sized>(value: &T) -> Option<&Tensor> {
    // SAFETY: `T` is `Triple<'x>`, and `'x` outlives the borrow of `value`. `Triple` is covariant,
    // so it may be read with the lifetime of that borrow.
    same::<T, Triple<'_>>().then(|| unsafe { (*ptr::from_ref(value).cast::<Triple<'_>>()).0 })
}

#[inline(always)]
pub(crate) fn ext<T: ?Sized>(value: &T) -> Option<ExtRef<'_>> {
    // SAFETY: `T` is `Pair<'x>`, and `'x` outlives the borrow of `value`. `Pair` is covariant, so
    // it may be read with the lifetime of that borrow.
    same::<T, Pair<'_>>().then(|| unsafe { (*ptr::from_ref(value).cast::<Pair<'_>>()).0 })
}

/// A type that our deserializer builds itself, in place of running its visitor.
///
/// # Safety
///
/// The type has no lifetime parameters, so that no other type has its id.
pub(crate) unsafe trait Native: Sized {
    type Visitor;

    /// Whether `V` is this type's own visitor.
    #[inline(always)]
    fn wanted_by<'de, V: Visitor<'de>>() -> Option<Same<Self, V::Value>> {
        (same::<V, Self::Visitor>() && same::<V::Value, Self>()).then_some(Same(PhantomData))
    }
}

// SAFETY: `Tensor` has no lifetime parameters.
unsafe impl Native for Tensor {
    type Visitor = TensorVisitor;
}

// SAFETY: `Ext` has no lifetime parameters.
unsafe impl Native for Ext {
    type Visitor = ExtVisitor;
}

// SAFETY: `Value` has no lifetime parameters.
unsafe impl Native for Value {
    type Visitor = ValueVisitor;
}

/// Proof that `A` and `B` are one type.
pub(crate) struct Same<A, B>(PhantomData<*mut (A, B)>);

impl<A, B> Same<A, B> {
    #[inline(always)]
    pub(crate) fn cast<E>(self, result: Result<A, E>) -> Result<B, E> {
        // SAFETY: only `Native::wanted_by` makes a `Same`, and only when `A` and `B` have one type
        // id. `A` has no lifetime parameters, so `B` is `A`. `ManuallyDrop` keeps the original from
        // being dropped, so the value is moved and not duplicated.
        unsafe { mem::transmute_copy(&ManuallyDrop::new(result)) }
    }
}
