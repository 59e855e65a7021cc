//! The two servers of a cluster: Ballista's own, with lithify's codec. Neither keeps anything that
//! a restart would lose, and neither ever commits.

use std::net::SocketAddr;
use std::sync::Arc;

use ballista_core::error::BallistaError;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tokio::net::TcpListener;
use tokio::runtime::Handle;

use crate::log::Store;
use crate::sql::Engine;
use crate::sql::cluster::{Codec, Host, MESSAGE_BYTES, explain, scheduler_address, session_config};
use crate::{Error, ErrorKind, Result};

const HEARTBEAT_SECONDS: u64 = 2;
/// An executor that is silent for this long is given up, and its tasks run elsewhere.
const SILENCE_SECONDS: u64 = 15;
/// When the result of a job whose submitter has died is deleted.
const RESULT_SECONDS: u64 = 6 * 3600;

fn failed(error: BallistaError) -> Error {
    Error::new(ErrorKind::Io, explain(&error.to_string()))
}

async fn bind(address: &str) -> Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.map_err(|e| Error::from(e).at(format!("cannot listen on {address:?}")))?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() {
        tracing::warn!("whoever can reach {address} can read and write as the executors can");
    }
    Ok((listener, address))
}

/// Serves until it is dropped.
pub(crate) async fn scheduler(listen: &str) -> Result<()> {
    let (listener, address) = bind(listen).await?;
    let config = SchedulerConfig {
        bind_host: address.ip().to_string(),
        bind_port: address.port(),
        executor_timeout_seconds: SILENCE_SECONDS,
        no_executors_grace_period_seconds: SILENCE_SECONDS,
        expire_dead_executor_interval_seconds: HEARTBEAT_SECONDS,
        finished_job_data_clean_up_interval_seconds: RESULT_SECONDS,
        finished_job_state_clean_up_interval_seconds: 600,
        grpc_server_max_decoding_message_size: MESSAGE_BYTES as u32,
        grpc_server_max_encoding_message_size: MESSAGE_BYTES as u32,
        grpc_client_max_message_size: MESSAGE_BYTES as u32,
        override_config_producer: Some(Arc::new(session_config)),
        override_physical_codec: Some(Arc::new(Codec::default())),
        ..SchedulerConfig::default()
    };
    let state = BallistaCluster::new_from_config(&config).await.map_err(failed)?;
    let server = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(state, Arc::new(config));
    let server = server.await.map_err(failed)?;
    tracing::info!(url = format!("http://{address}"), "scheduler listening");
    start_grpc_service_with_listener(listener, server).await.map_err(failed)
}

/// Serves until SIGINT or SIGTERM, with the threads and memory of `limits`. Work runs on `runtime`,
/// so that it cannot delay a heartbeat.
pub(crate) async fn executor(
    scheduler: &str,
    listen: &str,
    control_port: u16,
    limits: &Store,
    runtime: Handle,
) -> Result<()> {
    let (scheduler_host, scheduler_port) = scheduler_address(scheduler)?;
    let place = format!("scheduler {scheduler_host}:{scheduler_port}");
    // Ballista binds these itself, and cannot be left to choose a free port.
    let (results, address) = bind(listen).await?;
    let (control, control_address) =
        bind(&SocketAddr::new(address.ip(), control_port).to_string()).await?;
    drop((results, control));
    let host = address.to_string().rsplit_once(':').map(|(host, _)| host.to_owned());

    // Half is for DataFusion's operators, and half for lithify's work.
    let (threads, memory) = (limits.threads(), limits.memory() / 2);
    let work = Host::new(memory / threads as u64, runtime).with_merges().with_rewrites();
    let files = tempfile::TempDir::with_prefix("lithify-executor-")?;
    let config = ExecutorProcessConfig {
        external_host: host.clone().filter(|_| !address.ip().is_unspecified()),
        bind_host: host.unwrap_or_default(),
        port: address.port(),
        grpc_port: control_address.port(),
        scheduler_host,
        scheduler_port,
        // Any but zero makes it wait for a scheduler that is not up yet.
        scheduler_connect_timeout_seconds: u16::MAX,
        vcores: threads,
        memory_pool_size: Some(memory),
        work_dir: Some(files.path().to_string_lossy().into()),
        job_data_ttl_seconds: 24 * 3600,
        job_data_clean_up_interval_seconds: 3600,
        executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
        grpc_max_decoding_message_size: MESSAGE_BYTES as u32,
        grpc_max_encoding_message_size: MESSAGE_BYTES as u32,
        override_config_producer: Some(Arc::new(session_config)),
        override_physical_codec: Some(Arc::new(Codec::on(work))),
        override_function_registry: Some(Arc::new(Engine::new(limits, 0)?.state().into())),
        ..ExecutorProcessConfig::default()
    };
    tracing::info!(%address, threads, "executor joining {place}");
    start_executor_process(Arc::new(config)).await.map_err(|error| failed(error).at(place))
}
