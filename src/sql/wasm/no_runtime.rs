//! Stands in for the runtime in a build without it, where no function can be declared.

use super::Function;
use crate::{Error, ErrorKind, Result};

pub(super) enum Instance {}

impl Instance {
    pub fn new(_: &Function) -> Result<Self> {
        let cause = "WebAssembly needs a build with the cargo feature `wasm`";
        Err(Error::new(ErrorKind::Unsupported, cause))
    }

    pub fn call(&mut self, _: &[&[u8]], _: &mut Vec<u8>) -> Result<bool> {
        match *self {}
    }
}
