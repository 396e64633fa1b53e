//! The server's side of one connection's login, which the handshake calls for each SASL request.
//! Secrets are compared in constant time.

use ring::hmac;
use subtle::ConstantTimeEq;

use super::Credentials;
use super::scram::{Challenge, ScramHash, Verifier, random_text};
use crate::dcp::wire::Status;
use crate::sync::Arc;

/// A client may try each mechanism in turn.
const MAX_FAILURES: u32 = 4;
const NO_PLAIN: &str = "PLAIN needs TLS on a server that listens beyond loopback; use SCRAM or TLS";

/// A server's one user. It does not hold the password.
pub(crate) struct Account {
    user: String,
    salt: String,
    /// This is compared in place of the password, so that the time does not depend on its length.
    password_tag: hmac::Tag,
    verifiers: [Verifier; 3],
}

impl Account {
    pub(crate) fn new(Credentials { user, password }: Credentials) -> Result<Self, &'static str> {
        if [&user, &password]
            .iter()
            .any(|text| !(1..=512).contains(&text.len()) || text.contains('\0'))
        {
            return Err("a user's name and password have 1 to 512 bytes, and no NUL");
        }
        let salt = random_text().map_err(|_| "the system gave no random salt")?;
        Ok(Self {
            password_tag: ScramHash::Sha256.sign(salt.as_bytes(), password.as_bytes()),
            verifiers: ScramHash::ALL.map(|hash| Verifier::new(hash, &password, salt.as_bytes())),
            user,
            salt,
        })
    }

    fn accepts_plain(&self, message: &[u8]) -> bool {
        let [acting_as, user, password] = Vec::from_iter(message.split(|&byte| byte == 0))[..]
        else {
            return false;
        };
        self.accepts(user, password) && (acting_as.is_empty() || acting_as == user)
    }

    /// Checks the `USER:PASSWORD` of HTTP's Basic scheme. Either may have a colon of its own, so
    /// the text is split at the length of the name.
    pub(crate) fn accepts_basic(&self, login: &[u8]) -> bool {
        let (user, rest) = login.split_at(self.user.len().min(login.len()));
        self.accepts(user, rest.strip_prefix(b":").unwrap_or_default())
    }

    fn accepts(&self, user: &[u8], password: &[u8]) -> bool {
        let tag = ScramHash::Sha256.sign(self.salt.as_bytes(), password);
        (user.ct_eq(self.user.as_bytes()) & tag.as_ref().ct_eq(self.password_tag.as_ref())).into()
    }

    pub(crate) fn user(&self) -> &str {
        &self.user
    }

    fn verifier(&self, mechanism: &[u8]) -> Option<&Verifier> {
        let is_named = |verifier: &&Verifier| verifier.hash.mechanism().as_bytes() == mechanism;
        self.verifiers.iter().find(is_named)
    }
}

/// One connection's login. With no account it starts logged in, and accepts any PLAIN login.
pub(crate) struct Authenticator {
    account: Option<Arc<Account>>,
    allows_plain: bool,
    challenge: Option<Challenge>,
    is_logged_in: bool,
    failures: u32,
}

impl Authenticator {
    pub(crate) fn new(account: Option<Arc<Account>>, allows_plain: bool) -> Self {
        Self {
            is_logged_in: account.is_none(),
            account,
            allows_plain,
            challenge: None,
            failures: 0,
        }
    }

    pub(crate) fn is_logged_in(&self) -> bool {
        self.is_logged_in
    }

    pub(crate) fn has_failed_too_often(&self) -> bool {
        self.failures >= MAX_FAILURES
    }

    /// Lists the mechanisms on offer. SCRAM proves that the server knows the password, so it needs
    /// one.
    pub(crate) fn mechanisms(&self) -> String {
        let mut names = Vec::new();
        if self.account.is_some() {
            names.extend(ScramHash::ALL.map(ScramHash::mechanism));
        }
        names.extend(self.allows_plain.then_some("PLAIN"));
        names.join(" ")
    }

    pub(crate) fn start(&mut self, mechanism: &[u8], message: &[u8]) -> (Status, String) {
        self.challenge = None;
        if mechanism == b"PLAIN" && !self.allows_plain {
            // The password is not checked, so the reply reveals nothing about it.
            return (self.conclude(None).0, NO_PLAIN.to_owned());
        }
        let account = self.account.as_deref();
        if mechanism == b"PLAIN" {
            let is_right = account.is_none_or(|account| account.accepts_plain(message));
            return self.conclude(is_right.then(String::new));
        }
        let started = account.and_then(|account| {
            let (verifier, message) = (account.verifier(mechanism)?, str::from_utf8(message).ok()?);
            Challenge::new(verifier, &account.user, message, &random_text().ok()?)
        });
        let Some((challenge, server_first)) = started else {
            return self.conclude(None);
        };
        self.challenge = Some(challenge);
        (Status::AUTH_CONTINUE, server_first)
    }

    pub(crate) fn step(&mut self, message: &[u8]) -> (Status, String) {
        let server_final = self.challenge.take().and_then(|challenge| {
            let mechanism = challenge.hash.mechanism().as_bytes();
            let verifier = self.account.as_ref()?.verifier(mechanism)?;
            challenge.check(verifier, str::from_utf8(message).ok()?)
        });
        self.conclude(server_final)
    }

    /// Ends an attempt, which has succeeded if there is a last message for the client.
    fn conclude(&mut self, last_message: Option<String>) -> (Status, String) {
        self.is_logged_in |= last_message.is_some();
        self.failures += u32::from(last_message.is_none());
        last_message.map_or((Status::AUTH_ERROR, String::new()), |last| {
            (Status::SUCCESS, last)
        })
    }
}
