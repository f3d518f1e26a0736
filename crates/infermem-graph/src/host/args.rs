//! What a host kernel is given.

use infermem_device::{Element, Views};

use crate::{ArgKind, Dims, Scalar};

/// An argument as a running kernel sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Slot {
    /// A buffer, by its place among the views, which leave the scalars out.
    View(usize),
    Scalar(Scalar),
}

impl Slot {
    pub(crate) fn kind(self) -> ArgKind {
        match self {
            Self::View(_) => ArgKind::Buffer,
            Self::Scalar(scalar) => ArgKind::Scalar(scalar.type_name()),
        }
    }
}

/// A kernel asked for an argument that its launch does not have.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArgError {
    /// The launch has another number of arguments.
    #[error("the kernel takes {wanted} arguments, but the launch has {num_args}")]
    #[non_exhaustive]
    WrongCount {
        /// How many the kernel needs.
        wanted: usize,
        /// How many were recorded.
        num_args: usize,
    },
    /// The argument is of another kind.
    #[error("argument {position} is {recorded}, but the kernel takes {wanted}")]
    #[non_exhaustive]
    WrongKind {
        /// The argument.
        position: usize,
        /// What was recorded.
        recorded: ArgKind,
        /// What the kernel asked for.
        wanted: ArgKind,
    },
    /// The buffer has the other access, was taken already, or does not fit the element type.
    #[error("argument {position}: {cause}")]
    #[non_exhaustive]
    View {
        /// The argument.
        position: usize,
        /// Which of these it was.
        cause: infermem_device::Error,
    },
}

/// The arguments of a running [`HostKernel`](crate::HostKernel).
///
/// | Recorded with | Taken as |
/// |---|---|
/// | [`Launch::read`](crate::Launch::read) | `&[T]` |
/// | [`Launch::write`](crate::Launch::write) | `&mut [T]`, once |
/// | [`Launch::scalar`](crate::Launch::scalar) | the type that it was recorded with |
#[derive(Debug)]
pub struct Args<'a> {
    slots: &'a [Slot],
    dims: Dims,
    views: &'a Views<'a>,
}

impl<'a> Args<'a> {
    pub(super) fn new(slots: &'a [Slot], dims: Dims, views: &'a Views<'a>) -> Self {
        Self { slots, dims, views }
    }

    /// All the arguments, as a tuple of up to 16.
    #[inline]
    pub fn unpack<T: FromArgs<'a>>(&self) -> Result<T, ArgError> {
        T::from_args(self)
    }

    /// One argument.
    #[inline]
    pub fn get<T: FromArg<'a>>(&self, position: usize) -> Result<T, ArgError> {
        T::from_arg(self, position)
    }

    /// The launch dimensions.
    pub fn dims(&self) -> Dims {
        self.dims
    }

    #[inline]
    pub(crate) fn raw(&self, position: usize) -> Result<Slot, ArgError> {
        let (wanted, num_args) = (position.saturating_add(1), self.slots.len());
        self.slots.get(position).copied().ok_or_else(|| ArgError::WrongCount { wanted, num_args })
    }

    #[inline]
    fn view_index(&self, position: usize) -> Result<usize, ArgError> {
        match self.raw(position)? {
            Slot::View(index) => Ok(index),
            other => Err(ArgError::WrongKind {
                position,
                recorded: other.kind(),
                wanted: ArgKind::Buffer,
            }),
        }
    }
}

/// A type that one argument can be taken as: a slice or a scalar.
pub trait FromArg<'a>: Sized {
    /// Takes the argument at `position`.
    fn from_arg(args: &Args<'a>, position: usize) -> Result<Self, ArgError>;
}

impl<'a, T: Element> FromArg<'a> for &'a [T] {
    #[inline]
    fn from_arg(args: &Args<'a>, position: usize) -> Result<Self, ArgError> {
        args.views
            .read(args.view_index(position)?)
            .map_err(|cause| ArgError::View { position, cause })
    }
}

impl<'a, T: Element> FromArg<'a> for &'a mut [T] {
    #[inline]
    fn from_arg(args: &Args<'a>, position: usize) -> Result<Self, ArgError> {
        args.views
            .write(args.view_index(position)?)
            .map_err(|cause| ArgError::View { position, cause })
    }
}

/// A type that all the arguments can be taken as: a tuple, or a struct of your own.
pub trait FromArgs<'a>: Sized {
    /// Takes the arguments.
    fn from_args(args: &Args<'a>) -> Result<Self, ArgError>;
}

macro_rules! tuples {
    ([$($done:tt)*]) => {};
    ([$($type:ident $position:literal)*] $next:ident $next_position:literal $($rest:tt)*) => {
        impl<'a, $($type: FromArg<'a>,)* $next: FromArg<'a>> FromArgs<'a> for ($($type,)* $next,) {
            #[inline]
            fn from_args(args: &Args<'a>) -> Result<Self, ArgError> {
                let (wanted, num_args) = ($next_position + 1, args.slots.len());
                if wanted != num_args {
                    return Err(ArgError::WrongCount { wanted, num_args });
                }
                Ok(($(args.get($position)?,)* args.get($next_position)?,))
            }
        }
        tuples!([$($type $position)* $next $next_position] $($rest)*);
    };
}

tuples!([] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11 M 12 N 13 O 14 P 15);
