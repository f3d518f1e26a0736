//! Macros that define an item of the C interface and describe it for the C compiler to check.
//!
//! The driver and the runtime share this file.

/// An exported function.
pub struct Entry {
    pub name: &'static str,
    /// The first CUDA version with this signature.
    pub since: i32,
    /// The parameter list, as written in Rust.
    pub parameters: &'static str,
    #[allow(dead_code, reason = "only the driver hands out addresses")]
    pub address: fn() -> usize,
}

impl Entry {
    /// One line for the signature test.
    pub fn describe(&self) -> String {
        let parameters = self.parameters.replace('\n', " ");
        format!("function {} {} {parameters}\n", self.name, self.since)
    }
}

/// Defines exported functions, and `ENTRIES` to list them.
///
/// Each line is `VERSION [name other_name] (parameters) => body;`. The function hands its name,
/// version and body to the `enter` in scope. Passing its own name also keeps the linker from
/// merging it with another, and makes it long enough to be patched.
macro_rules! entry_points {
    ($status:ty; $($since:literal [$($name:ident)+] $list:tt => $body:expr;)*) => {
        $($(
            #[unsafe(no_mangle)]
            #[inline(never)]
            #[allow(non_snake_case, unused_unsafe, clippy::too_many_arguments)]
            unsafe extern "C" fn $name $list -> $status {
                // SAFETY: the caller passes pointers that are null or valid as NVIDIA's header
                // describes them, and the bodies rely on nothing else.
                unsafe { enter(stringify!($name), $since, $body) }
            }
        )+)*

        pub static ENTRIES: &[crate::declare::Entry] = &[$($(crate::declare::Entry {
            name: stringify!($name),
            since: $since,
            parameters: stringify!($list),
            address: || $name as *const () as usize,
        },)+)*];
    };
}

/// Defines types and constants under their C names, and `describe` to state their layouts and
/// values as C expressions.
macro_rules! c_items {
    (
        $(type $alias:ident = $target:ty;)*
        $(struct $record:ident { $($field:ident: $field_type:ty,)* })*
        $(const $constant:ident: $constant_type:ty = $value:expr;)*
    ) => {
        $(#[allow(non_camel_case_types)] pub type $alias = $target;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types, non_snake_case)]
            pub struct $record { $(pub $field: $field_type,)* }
        )*
        $(#[allow(non_upper_case_globals)] pub const $constant: $constant_type = $value;)*

        pub fn describe() -> String {
            let facts: &[(&str, usize)] = &[
                $((concat!("sizeof(", stringify!($alias), ")"), size_of::<$alias>()),)*
                $(
                    (concat!("sizeof(", stringify!($record), ")"), size_of::<$record>()),
                    $((
                        concat!("offsetof(", stringify!($record), ", ", stringify!($field), ")"),
                        std::mem::offset_of!($record, $field),
                    ),)*
                )*
                $((concat!("(size_t)", stringify!($constant)), $constant as usize),)*
            ];
            facts.iter().map(|(c, value)| format!("fact {} == {value}\n", c.replace("r#", ""))).collect()
        }
    };
}
