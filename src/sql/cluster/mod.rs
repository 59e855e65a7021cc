//! Plans that run on Apache DataFusion Ballista.
//!
//! The submitter plans as it would for itself, with more partitions, and then makes the operators
//! fit to travel ([`distribute`]): each scan becomes a list of tasks that name the row groups to
//! read. Ballista cuts the plan into stages at its shuffles. All that lithify itself does on an
//! executor is some [`Work`], which one operator carries and the [`Codec`] encodes.

mod codec;
mod distribute;
mod job;
pub(crate) mod wire;
mod work;

use std::sync::Arc;

use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;
use object_store::path::Path;
use serde::de::DeserializeOwned;
use url::Url;

pub(crate) use self::codec::Codec;
pub(crate) use self::job::{MESSAGE_BYTES, explain, session_config};
pub(crate) use self::work::{Host, Output, Work, answer, items};
use crate::log::Store;
use crate::{Error, Result};

/// The most tasks in a stage.
pub(crate) const MOST_TASKS: usize = 512;

/// A scheduler, and the store that its executors are to open.
#[derive(Clone)]
pub(crate) struct Cluster {
    host: String,
    port: u16,
    store: String,
}

/// The host and port of `http://host:port`, in which the scheme can be left out or be `df`.
pub(crate) fn scheduler_address(url: &str) -> Result<(String, u16)> {
    let whole = if url.contains("://") { url.into() } else { format!("df://{url}") };
    let url = Url::parse(&whole).ok().filter(|url| {
        ["http", "df"].contains(&url.scheme())
            && url.authority().find('@').is_none()
            && ["", "/"].contains(&url.path())
    });
    let address = url.and_then(|url| Some((url.host_str()?.into(), url.port_or_known_default()?)));
    // The URL is left out: it may hold a secret.
    address.ok_or_else(|| Error::invalid("give a scheduler's URL as http://HOST:PORT"))
}

impl Cluster {
    pub fn new(url: &str, store: &Store) -> Result<Self> {
        let (host, port) = scheduler_address(url)?;
        let (objects, store) = (store.objects(), store.objects().url(&Path::ROOT));
        if objects.is_remote() && !store.contains("://") {
            return Err(Error::invalid("a cluster needs a store that was opened by its URL"));
        }
        Ok(Self { host, port, store })
    }

    /// Runs a plan to its end, and then streams its partitions, in their order.
    pub async fn run(&self, plan: Arc<dyn ExecutionPlan>) -> Result<SendableRecordBatchStream> {
        job::run(self, plan).await
    }

    /// Runs a plan whose work gives [`answer`]s, and returns them in the order of its partitions.
    pub async fn answers<T: DeserializeOwned>(
        &self,
        plan: Arc<dyn ExecutionPlan>,
    ) -> Result<Vec<T>> {
        items(self.run(plan).await?).try_collect().await
    }
}
