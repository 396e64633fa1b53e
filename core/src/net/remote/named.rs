//! The methods of a [`RemoteSubscription`] that has a name. The server's engine keeps its positions.

use std::future::poll_fn;

use super::RemoteSubscription;
use crate::history::Positions;
use crate::net::connection::ClientConfig;
use crate::net::error::Error;
use crate::net::protocol::{UNSUBSCRIBE, refusal_in};
use crate::partition::SubscriberError;
use crate::partition::subscribers::check_name;
use crate::subscription::{Request, check_delivered};

impl RemoteSubscription {
    /// As [`connect`](Self::connect), under a name, as [`Engine::subscribe_as`](crate::Engine::subscribe_as)
    /// takes. The server frees the name when the connection closes, or has been
    /// [silent](ClientConfig::silence_timeout).
    ///
    /// After a lost connection, connect again with the name alone. [Positions](Self::positions) in the
    /// request would count as acknowledged.
    ///
    /// # Errors
    ///
    /// As `connect`. The server refuses a name that is in use with the status `KEY_EEXISTS`, and a
    /// partition that is not active with `NOT_STORED`.
    pub async fn connect_as(
        address: &str,
        config: &ClientConfig,
        name: &str,
        request: impl Into<Request>,
    ) -> Result<Self, Error> {
        check_name(name)?;
        Self::open(address, config, name, request.into()).await
    }

    /// As [`Subscription::has_new_name`](crate::Subscription::has_new_name).
    pub fn has_new_name(&self) -> bool {
        self.is_new_name == Some(true)
    }

    /// As [`Subscription::acknowledge`](crate::Subscription::acknowledge). It waits for no reply: if the
    /// server refuses, a later [`recv`](Self::recv) or [`close`](Self::close) fails.
    ///
    /// # Errors
    ///
    /// If the subscription has no name, has not reached a position, or has lost its connection.
    pub fn acknowledge(&mut self, positions: impl Into<Positions>) -> Result<(), Error> {
        self.is_new_name.ok_or(SubscriberError::Unnamed)?;
        let positions = positions.into().into_iter();
        let delivered = positions.map(|at| check_delivered(self.position(at.partition()), at));
        let delivered = delivered.collect::<Result<_, _>>()?;
        let connection = self.connection.as_mut().ok_or(Error::Closed)?;
        connection.writer.acknowledge(delivered);
        Ok(())
    }

    /// Unsubscribes, and waits until the server has freed the name and saved what has been
    /// acknowledged. A drop waits for neither, and may lose the last acknowledgements.
    ///
    /// # Errors
    ///
    /// If the connection fails, or the server has refused an acknowledgement or cannot save it.
    pub async fn close(self) -> Result<(), Error> {
        let mut connection = self.connection.ok_or(Error::Closed)?;
        connection.writer.queue(UNSUBSCRIBE, &[]);
        let mut outcome = Ok(());
        loop {
            poll_fn(|context| connection.poll_wait(context)).await?;
            if let Some(frame) = connection.input.take()? {
                if let Some((status, message)) = refusal_in(&frame) {
                    outcome = outcome.and(Err(Error::Refused { status, message }));
                }
                if frame.opcode == UNSUBSCRIBE {
                    return outcome;
                }
            }
        }
    }
}
