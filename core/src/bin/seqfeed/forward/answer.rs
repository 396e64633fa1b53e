//! Reads the broker's answer to a message that was published to a stream.

use async_nats::jetstream::ErrorCode;
use serde::Deserialize;

/// Why the broker has not stored a message.
#[derive(Deserialize)]
pub struct Refusal {
    #[serde(rename = "err_code")]
    pub code: Option<ErrorCode>,
    #[serde(default)]
    pub description: String,
}

impl Refusal {
    pub fn reason(&self) -> String {
        match self.code {
            Some(ErrorCode::INSUFFICIENT_RESOURCES) => "its storage is full".to_owned(),
            _ => format!("it refuses a message: {}", self.description),
        }
    }
}

/// Returns the sequence at which the broker has stored the message that `reply` answers.
pub fn acknowledged_sequence(reply: &async_nats::Message) -> Result<u64, Refusal> {
    #[derive(Deserialize)]
    struct Answer {
        #[serde(default)]
        seq: u64,
        error: Option<Refusal>,
    }
    match serde_json::from_slice(&reply.payload) {
        Ok(Answer {
            error: Some(refusal),
            ..
        }) => Err(refusal),
        Ok(Answer { seq: seq @ 1.., .. }) => Ok(seq),
        _ => Err(Refusal {
            code: None,
            description: "no stream has acknowledged it".to_owned(),
        }),
    }
}
