//! Lists that Python gives.

use pyo3::{conversion::FromPyObjectOwned, exceptions::PyValueError, prelude::*};

/// As many as a pool can have blocks.
const MAX_ITEMS: usize = infermem::kv::MAX_BLOCKS;

/// The items of a collection. PyO3's own `Vec` reserves room for whatever length an object claims,
/// and so aborts the process on `range(10**13)`.
pub struct List<T>(pub Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for List<T> {
    type Error = PyErr;

    fn extract(items: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let len = items.len()?;
        if len > MAX_ITEMS {
            return Err(PyValueError::new_err(format!(
                "{len} items are past the limit of {MAX_ITEMS}"
            )));
        }
        let items = items.try_iter()?.take(len).map(|item| item?.extract().map_err(Into::into));
        items.collect::<PyResult<_>>().map(Self)
    }
}

impl<T> IntoIterator for List<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
