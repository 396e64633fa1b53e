//! Decides which of the stream's last messages the broker has accepted, when its answers were lost.
//!
//! Finding a message in the stream is not enough. When the account's storage is full, `nats-server`
//! 2.9 stores a message, refuses it, and only then removes it. It does keep the id of the last
//! message that it has accepted, and gives that when it refuses a message that expects another.

use anyhow::Result;
use async_nats::HeaderMap;
use async_nats::header::NATS_EXPECTED_LAST_MESSAGE_ID;
use async_nats::jetstream::ErrorCode;

use super::answer::acknowledged_sequence;
use super::stream::{Mark, Stream};

/// Returns the newest message above the sequence `floor`, and not above `ceiling`, that is known to be
/// accepted. Any that follow it must be sent again, which at worst repeats them.
pub async fn newest_accepted(
    stream: &Stream,
    prefix: &str,
    floor: u64,
    ceiling: u64,
) -> Result<Option<Mark>> {
    if ceiling <= floor {
        return Ok(None);
    }
    // The broker answers this only once it has accepted or refused each message up to `ceiling`.
    let last_id = last_accepted_id(stream, prefix).await;
    let has_restarted = last_id.as_deref() == Some("");
    let mut accepted_ids = Vec::from_iter(last_id);
    for sequence in (floor + 1..=ceiling).rev() {
        let Some(message) = stream.message_at(sequence).await? else {
            continue;
        };
        // A broker that knows no last id has restarted since it stored any message that named one.
        let has_outlasted_restart = has_restarted && message.previous_id.is_some();
        if has_outlasted_restart || accepted_ids.contains(&message.mark.id) {
            return Ok(Some(message.mark));
        }
        // The broker stores a message, even briefly, only if it has accepted the one that it names.
        accepted_ids.extend(message.previous_id);
    }
    Ok(None)
}

/// Publishes a message that the broker must refuse, and returns the id that the refusal gives. That is
/// empty if the broker has forgotten it. Returns `None` if the broker refuses for another reason.
async fn last_accepted_id(stream: &Stream, prefix: &str) -> Option<String> {
    let (broker, mut headers) = (&stream.broker, HeaderMap::new());
    // No message has this id, since it is random.
    headers.insert(NATS_EXPECTED_LAST_MESSAGE_ID, broker.client.new_inbox());
    let reply = loop {
        let subject = format!("{prefix}.probe");
        let request = (broker.client).request_with_headers(subject, headers.clone(), "".into());
        match broker.answer(request).await {
            Ok(reply) => break reply.ok()?,
            Err(reason) => broker.health.pause(reason).await,
        }
    };
    let refusal = acknowledged_sequence(&reply).err()?;
    let (_, id) = refusal.description.split_once(':')?;
    (refusal.code == Some(ErrorCode::STREAM_WRONG_LAST_MESSAGE_ID)).then(|| id.trim().to_owned())
}
