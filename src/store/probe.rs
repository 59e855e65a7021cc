//! The test that a store honours conditional writes, without which commits would overwrite each
//! other in silence.
//!
//! The probe's object is never deleted and never changes, so any number of processes can probe at
//! once, and no condition is ever put on a missing key, which MinIO does not check.

use bytes::Bytes;
use object_store::PutMode;
use object_store::path::Path;

use super::objects::Backend;
use super::{Objects, Version};
use crate::{Error, ErrorKind, Result};

/// The path of the object that the probe writes to.
pub(crate) const PROBE: &str = "probe.json";
const CONTENT: Bytes = Bytes::from_static(b"{\"purpose\":\"tests conditional writes\"}\n");

impl Objects {
    /// Refuses a store that ignores or lacks conditional writes. Once passed, it costs nothing.
    pub(crate) async fn probe(&self) -> Result<()> {
        let Backend::Remote(remote) = &self.backend else { return Ok(()) };
        remote.probed.get_or_try_init(|| self.try_false_conditions()).await.copied()
    }

    async fn try_false_conditions(&self) -> Result<()> {
        if self.read(&Path::from(PROBE)).await?.is_none() {
            self.put(&Path::from(PROBE), CONTENT).await?;
        }
        let stale =
            Version { e_tag: Some(format!("\"{:032}\"", 0)), version: Some("1".to_owned()) };
        for (header, mode) in
            [("If-None-Match", PutMode::Create), ("If-Match", PutMode::Update(stale))]
        {
            let fault = match self.write(&Path::from(PROBE), CONTENT, mode).await {
                Err(error) if error.kind() == ErrorKind::Conflict => continue,
                Err(error) if error.kind() == ErrorKind::Unsupported => "does not support",
                Err(error) => return Err(error),
                Ok(_) => "ignores",
            };
            let message = format!(
                "{} {fault} conditional writes ({header}), so writers could overwrite each other's \
                 commits; use a store that honours them, or open a local directory by its path",
                self.url(&Path::ROOT)
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }
}
