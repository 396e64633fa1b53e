//! Finds each partition's node, and keeps that up to date in the background.
//!
//! Each node is asked by a task of its own, so one that is dead or frozen delays no other. The asking
//! never stops, since a node that has been replaced may not know it, and then gives no sign.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::Address;
use super::config::RoutingConfig;
use super::directory::{Directory, Routes};
use super::notice::{Outages, Purpose};
use super::retry::Failure;
use super::survey::{Identity, MAX_NODES, Survey};
use crate::change::PartitionId;
use crate::dcp::wire::Opcode;
use crate::net::client::Client;
use crate::net::connection::{ClientConfig, host_and_port};
use crate::net::error::Error;
use crate::sync::{Arc, Mutex};

const SURVEY_INTERVAL: Duration = Duration::from_millis(200);
/// However often a refresh is asked for, a node is left alone for this long.
const MIN_SURVEY_INTERVAL: Duration = Duration::from_millis(2);
/// The pause after a failure that no retry can cure. It is long, since a node logs each failed
/// login.
const FINAL_FAILURE_INTERVAL: Duration = Duration::from_secs(5);
/// A node that has answered before is down once it is silent for this long.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(3);
/// A survey stops early if the node's cluster config is unchanged. A term can change without that,
/// so a full survey is made at least this often.
const FULL_SURVEY_INTERVAL: Duration = Duration::from_secs(10);
/// How long the first routes wait for other nodes, once one has answered.
const OTHER_ANSWERS_TIME: Duration = Duration::from_millis(500);

type Answer = (Address, Result<Survey, Error>);

/// The newest routes, and the task that waits for a change.
type Published = Arc<Mutex<(Arc<Routes>, Option<Waker>)>>;

pub(super) struct Locator {
    pub(super) config: RoutingConfig,
    pub(super) identity: Identity,
    pub(super) outages: Outages,
    published: Published,
    refresh: watch::Sender<()>,
    /// Dropping this ends all surveys.
    _task: JoinSet<()>,
}

impl Locator {
    /// Waits for the first routes. If no node can be reached, it fails unless it `waits_for_nodes`.
    pub(super) async fn start(
        config: &RoutingConfig,
        waits_for_nodes: bool,
    ) -> Result<Self, Error> {
        if !(1..=MAX_NODES).contains(&config.addresses.len()) {
            return Err(Error::AddressCount(config.addresses.len()));
        }
        let (sender, answers) = mpsc::channel(MAX_NODES);
        let mut surveys = Surveys {
            client: config.client.clone(),
            directory: Directory::default(),
            outages: Outages::new(config.on_notice.clone()),
            tasks: BTreeMap::new(),
            refresh: watch::Sender::new(()),
            sender,
            answers,
        };
        for address in &config.addresses {
            host_and_port(address)?;
            surveys.directory.add(&address.as_str().into(), true);
        }
        let identity = surveys.until_first_routes(config, waits_for_nodes).await?;
        let published = Arc::new(Mutex::new((Arc::new(surveys.directory.routes()), None)));
        let (outages, refresh) = (surveys.outages.clone(), surveys.refresh.clone());
        let mut task = JoinSet::new();
        task.spawn(surveys.publish(Arc::clone(&published)));
        Ok(Self {
            config: config.clone(),
            identity,
            outages,
            published,
            refresh,
            _task: task,
        })
    }

    pub(super) fn routes(&self) -> Arc<Routes> {
        Arc::clone(&self.published.lock().0)
    }

    /// Returns the newest routes, and wakes the task at the next change. Only one task may wait.
    pub(super) fn watch_routes(&self, context: &Context<'_>) -> Arc<Routes> {
        let mut published = self.published.lock();
        published.1 = Some(context.waker().clone());
        Arc::clone(&published.0)
    }

    pub(super) async fn until(&self, is_met: impl Fn(&Arc<Routes>) -> bool) {
        poll_fn(|context| match is_met(&self.watch_routes(context)) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await;
    }

    /// Waits until `partition` is active on a node other than `address`.
    pub(super) async fn until_moved(&self, partition: PartitionId, address: &Address) {
        self.until(|routes| routes.has_left(partition, address))
            .await;
    }

    /// Has every node asked again now.
    pub(super) fn refresh(&self) {
        self.refresh.send_replace(());
    }

    /// Connects to a node, and checks that it still belongs to the cluster. A connection for writes has
    /// the id of its `writer`.
    pub(super) fn connect(
        &self,
        address: &Address,
        writer: Option<u128>,
    ) -> impl Future<Output = Result<Client, Error>> + use<> {
        let (mut config, identity) = (self.config.client.clone(), self.identity.clone());
        config.writer = writer;
        let address = Arc::clone(address);
        async move {
            let client = Client::connect(&address, &config).await?;
            identity.check(&address, &Identity::of(&client))?;
            Ok(client)
        }
    }
}

/// The tasks that ask the nodes, and what they have found.
struct Surveys {
    client: ClientConfig,
    directory: Directory,
    outages: Outages,
    tasks: BTreeMap<Address, JoinSet<()>>,
    refresh: watch::Sender<()>,
    sender: mpsc::Sender<Answer>,
    answers: mpsc::Receiver<Answer>,
}

impl Surveys {
    async fn until_first_routes(
        &mut self,
        config: &RoutingConfig,
        waits_for_nodes: bool,
    ) -> Result<Identity, Error> {
        let mut timer = pin!(sleep(match waits_for_nodes {
            true => Duration::MAX,
            false => config.retry_timeout,
        }));
        let (mut failure, mut is_forming) = (None, false);
        loop {
            let had_answer = self.directory.identity.is_some();
            let (address, outcome) = tokio::select! {
                biased;
                answer = self.next() => answer,
                () = &mut timer => break,
            };
            match outcome.map_err(|cause| (Failure::of(&cause), cause)) {
                Ok(()) if had_answer => {}
                Ok(()) => timer.set(sleep(OTHER_ANSWERS_TIME)),
                Err((Failure::Final, cause)) if self.directory.is_given(&address) => {
                    return Err(cause);
                }
                Err((kind, cause)) => {
                    self.outages.record(&address, Purpose::Survey, Some(&cause));
                    // A cluster that has yet to form refuses, and is worth waiting for.
                    if kind == Failure::Refused || failure.is_none() {
                        (failure, is_forming) = (Some(cause), kind == Failure::Refused);
                    }
                }
            }
            let waits = self.directory.identity.is_none() && (waits_for_nodes || is_forming);
            if self.directory.has_heard_enough() && !waits {
                break;
            }
        }
        self.directory.check_one_history()?;
        (self.directory.identity.clone()).ok_or(failure.unwrap_or(config.timeout_error()))
    }

    async fn publish(mut self, published: Published) {
        loop {
            if let (address, Err(cause)) = self.next().await {
                self.outages.record(&address, Purpose::Survey, Some(&cause));
            }
            let routes = self.directory.routes();
            let mut published = published.lock();
            if *published.0 != routes {
                let (_, waker) = std::mem::replace(&mut *published, (Arc::new(routes), None));
                drop(published);
                // No wake is lost: `watch_routes` leaves its waker under the same lock.
                waker.into_iter().for_each(Waker::wake);
            }
        }
    }

    /// Records the next answer, and returns whether that node is up. It is safe to cancel.
    async fn next(&mut self) -> (Address, Result<(), Error>) {
        let mut earlier = std::mem::take(&mut self.tasks);
        for address in self.directory.addresses() {
            let task = earlier.remove(address).unwrap_or_else(|| {
                let node = NodeSurvey {
                    address: Arc::clone(address),
                    config: self.client.clone(),
                    last: None,
                };
                let mut task = JoinSet::new();
                task.spawn(node.run(self.refresh.subscribe(), self.sender.clone()));
                task
            });
            self.tasks.insert(Arc::clone(address), task);
        }
        (earlier.into_keys()).for_each(|address| self.outages.forget(&address));
        let (address, answer) = self.answers.recv().await.expect("this has a sender");
        let outcome = self.directory.record(&address, answer);
        if outcome.is_ok() {
            self.outages.record(&address, Purpose::Survey, None);
        }
        (address, outcome)
    }
}

struct NodeSurvey {
    address: Address,
    config: ClientConfig,
    /// The connection, and the cluster config and the time of its last complete survey.
    last: Option<(Client, Vec<u8>, Instant)>,
}

impl NodeSurvey {
    async fn run(mut self, mut refresh: watch::Receiver<()>, answers: mpsc::Sender<Answer>) {
        loop {
            refresh.mark_unchanged();
            let mut pause = MIN_SURVEY_INTERVAL;
            if let Some(answer) = self.ask().await.transpose() {
                if matches!(&answer, Err(cause) if Failure::of(cause) == Failure::Final) {
                    pause = FINAL_FAILURE_INTERVAL;
                }
                let _ = answers.send((Arc::clone(&self.address), answer)).await;
            }
            sleep(pause).await;
            let _ = timeout(SURVEY_INTERVAL, refresh.changed()).await;
        }
    }

    /// Returns `None` if nothing has changed.
    async fn ask(&mut self) -> Result<Option<Survey>, Error> {
        let (mut client, known, asked_at) = match self.last.take() {
            Some(last) => last,
            None => {
                let client = Client::connect(&self.address, &self.config).await?;
                (client, Vec::new(), Instant::now())
            }
        };
        let reply = client.connection.request(Opcode::CLUSTER_CONFIG, "", &[]);
        let config = reply.await?.value.to_vec();
        if !known.is_empty() && config == known && asked_at.elapsed() < FULL_SURVEY_INTERVAL {
            self.last = Some((client, known, asked_at));
            return Ok(None);
        }
        let survey = Survey::of(&mut client, &self.address, &config).await?;
        // The first answer may take longer, since a node that is starting keeps its clients waiting.
        let reply_timeout = &mut client.connection.reply_timeout;
        *reply_timeout = SURVEY_TIMEOUT.min(*reply_timeout);
        self.last = Some((client, config, Instant::now()));
        Ok(Some(survey))
    }
}
