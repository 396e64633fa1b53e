//! Both sides of SCRAM (RFC 5802) without channel binding, on ring's primitives. The rsasl crate
//! has SCRAM too, but does not compare proofs in constant time.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

use super::Credentials;

const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
/// A server could otherwise make a proof cheap to crack, or have a client compute for ever.
const ACCEPTED_ITERATIONS: RangeInclusive<u32> = 4096..=200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScramHash {
    Sha512,
    Sha256,
    Sha1,
}

impl ScramHash {
    /// Every hash, strongest first.
    pub(crate) const ALL: [Self; 3] = [Self::Sha512, Self::Sha256, Self::Sha1];

    /// Returns the mechanism's name in Couchbase's spelling, which lacks the standard's second
    /// hyphen.
    pub(crate) fn mechanism(self) -> &'static str {
        match self {
            Self::Sha512 => "SCRAM-SHA512",
            Self::Sha256 => "SCRAM-SHA256",
            Self::Sha1 => "SCRAM-SHA1",
        }
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha1 => (
                hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
                pbkdf2::PBKDF2_HMAC_SHA1,
            ),
        }
    }

    fn digest(self, bytes: &[u8]) -> digest::Digest {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes)
    }

    pub(super) fn sign(self, key: &[u8], message: &[u8]) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message)
    }
}

/// Returns random text, for a nonce or a salt.
pub(crate) fn random_text() -> Result<String, getrandom::Error> {
    let mut bytes = [0; 18];
    getrandom::fill(&mut bytes)?;
    Ok(BASE64.encode(bytes))
}

fn xor(a: &[u8], b: &[u8]) -> Vec<u8> {
    a.iter().zip(b).map(|(a, b)| a ^ b).collect()
}

fn escape(user: &str) -> String {
    user.replace('=', "=3D").replace(',', "=2C")
}

/// What a server keeps in place of a password.
pub(super) struct Verifier {
    pub(super) hash: ScramHash,
    salt: Vec<u8>,
    stored_key: digest::Digest,
    server_key: hmac::Tag,
}

impl Verifier {
    pub(super) fn new(hash: ScramHash, password: &str, salt: &[u8]) -> Self {
        Self::with_client_key(hash, password, salt, ITERATIONS).0
    }

    fn with_client_key(
        hash: ScramHash,
        password: &str,
        salt: &[u8],
        iterations: NonZeroU32,
    ) -> (Self, hmac::Tag) {
        let (mac, kdf) = hash.algorithms();
        let mut salted = vec![0; mac.digest_algorithm().output_len()];
        pbkdf2::derive(kdf, iterations, salt, password.as_bytes(), &mut salted);
        let client_key = hash.sign(&salted, b"Client Key");
        let verifier = Self {
            hash,
            salt: salt.to_vec(),
            stored_key: hash.digest(client_key.as_ref()),
            server_key: hash.sign(&salted, b"Server Key"),
        };
        (verifier, client_key)
    }

    /// Turns a client's key into its proof, and back.
    fn mask(&self, bytes: &[u8], transcript: &str) -> Vec<u8> {
        let signature = self
            .hash
            .sign(self.stored_key.as_ref(), transcript.as_bytes());
        xor(bytes, signature.as_ref())
    }

    fn server_final(&self, transcript: &str) -> String {
        let signature = self
            .hash
            .sign(self.server_key.as_ref(), transcript.as_bytes());
        format!("v={}", BASE64.encode(signature))
    }
}

/// The server's side, between its two messages.
pub(super) struct Challenge {
    pub(super) hash: ScramHash,
    /// An unknown user is challenged like any other, and fails only at the end.
    is_known_user: subtle::Choice,
    /// What the client's last message must start with.
    binding_and_nonce: String,
    transcript: String,
}

impl Challenge {
    /// Returns the challenge and the server's first message, or `None` if the client's is
    /// malformed.
    pub(super) fn new(
        verifier: &Verifier,
        user: &str,
        client_first: &str,
        nonce: &str,
    ) -> Option<(Self, String)> {
        let (flag, rest) = client_first.split_once(',')?;
        let (acting_as, bare) = rest.split_once(',')?;
        let mut attributes = bare.split(',');
        let name = attributes.next()?.strip_prefix("n=")?;
        let client_nonce = attributes.next()?.strip_prefix("r=")?;
        let is_itself = acting_as.is_empty() || acting_as.strip_prefix("a=") == Some(name);
        if !matches!(flag, "n" | "y") || !is_itself || client_nonce.is_empty() {
            return None;
        }
        let salt = BASE64.encode(&verifier.salt);
        let server_first = format!("r={client_nonce}{nonce},s={salt},i={ITERATIONS}");
        let binding = BASE64.encode(format!("{flag},{acting_as},"));
        let challenge = Self {
            hash: verifier.hash,
            is_known_user: name.as_bytes().ct_eq(escape(user).as_bytes()),
            binding_and_nonce: format!("c={binding},r={client_nonce}{nonce}"),
            transcript: format!("{bare},{server_first}"),
        };
        Some((challenge, server_first))
    }

    /// Returns the server's last message, if the client has proved that it knows the password.
    pub(super) fn check(self, verifier: &Verifier, client_final: &str) -> Option<String> {
        let (unproved, proof) = client_final.rsplit_once(",p=")?;
        let extensions = unproved.strip_prefix(&self.binding_and_nonce)?;
        let (proof, stored_key) = (BASE64.decode(proof).ok()?, verifier.stored_key.as_ref());
        if proof.len() != stored_key.len()
            || !(extensions.is_empty() || extensions.starts_with(','))
        {
            return None;
        }
        let transcript = format!("{},{unproved}", self.transcript);
        let proved = self.hash.digest(&verifier.mask(&proof, &transcript));
        bool::from(proved.as_ref().ct_eq(stored_key) & self.is_known_user)
            .then(|| verifier.server_final(&transcript))
    }
}

/// The client's side of one login.
pub(crate) struct ScramClient<'a> {
    pub(crate) hash: ScramHash,
    pub(crate) credentials: &'a Credentials,
    pub(crate) nonce: &'a str,
}

/// The last message of a server that knows the password.
pub(crate) struct ServerSignature(String);

impl ServerSignature {
    /// Extensions may follow the signature, and are ignored.
    pub(crate) fn is(&self, server_final: &[u8]) -> bool {
        let signature = server_final.split(|&byte| byte == b',').next();
        self.0
            .as_bytes()
            .ct_eq(signature.unwrap_or_default())
            .into()
    }
}

impl ScramClient<'_> {
    fn bare(&self) -> String {
        format!("n={},r={}", escape(&self.credentials.user), self.nonce)
    }

    pub(crate) fn client_first(&self) -> String {
        format!("n,,{}", self.bare())
    }

    /// Returns the client's proof and the reply to expect, or `None` if `server_first` is
    /// unacceptable.
    pub(crate) fn client_final(&self, server_first: &[u8]) -> Option<(String, ServerSignature)> {
        let server_first = str::from_utf8(server_first).ok()?;
        let mut attributes = server_first.split(',');
        let mut next = |name| attributes.next()?.strip_prefix(name);
        let nonce =
            next("r=").filter(|both| both.starts_with(self.nonce) && *both != self.nonce)?;
        let salt = BASE64.decode(next("s=")?).ok()?;
        let iterations: NonZeroU32 = next("i=")?.parse().ok()?;
        if !ACCEPTED_ITERATIONS.contains(&iterations.get()) {
            return None;
        }
        let (verifier, client_key) =
            Verifier::with_client_key(self.hash, &self.credentials.password, &salt, iterations);
        let unproved = format!("c={},r={nonce}", BASE64.encode("n,,"));
        let transcript = format!("{},{server_first},{unproved}", self.bare());
        let proof = BASE64.encode(verifier.mask(client_key.as_ref(), &transcript));
        Some((
            format!("{unproved},p={proof}"),
            ServerSignature(verifier.server_final(&transcript)),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hash, each side's nonce, the salt, the proof and the signature of the examples in
    /// RFC 5802 and RFC 7677.
    const EXAMPLES: [(ScramHash, [&str; 5]); 2] = [
        (
            ScramHash::Sha1,
            [
                "fyko+d2lbbFgONRv9qkxdawL",
                "3rfcNHYJY1ZVvWVs7j",
                "QSXCR+Q6sek8bf92",
                "v0X8v3Bz2T0CJGbJQyF0X+HI4Ts=",
                "rmF9pqV8S7suAoZWja4dJRkFsKQ=",
            ],
        ),
        (
            ScramHash::Sha256,
            [
                "rOprNGfwEbeRWgbNEkqO",
                "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0",
                "W22ZaJ0SNY7soEsUEjb6gQ==",
                "dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=",
                "6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=",
            ],
        ),
    ];

    fn client(hash: ScramHash, credentials: &Credentials) -> ScramClient<'_> {
        ScramClient {
            hash,
            credentials,
            nonce: "c",
        }
    }

    #[test]
    fn both_sides_give_the_standards_examples() {
        for (hash, [nonce, server_nonce, salt, proof, signature]) in EXAMPLES {
            let credentials = &Credentials::new("user", "pencil");
            let attempt = ScramClient {
                hash,
                credentials,
                nonce,
            };
            let verifier = Verifier::new(hash, "pencil", &BASE64.decode(salt).unwrap());
            let (challenge, first) =
                Challenge::new(&verifier, "user", &attempt.client_first(), server_nonce).unwrap();
            let (last, expected) = attempt.client_final(first.as_bytes()).unwrap();
            assert_eq!(last, format!("c=biws,r={nonce}{server_nonce},p={proof}"));
            let answer = challenge.check(&verifier, &last).unwrap();
            assert_eq!(answer, format!("v={signature}"));
            assert!(expected.is(answer.as_bytes()) && !expected.is(b"v="));
        }
    }

    #[test]
    fn every_message_may_have_extensions_but_no_mandatory_one() {
        let credentials = &Credentials::new("user", "pencil");
        let attempt = client(ScramHash::Sha1, credentials);
        assert!(attempt.client_final(b"m=1,r=cs,s=AAAA,i=4096").is_none());
        let (_, expected) = attempt.client_final(b"r=cs,s=AAAA,i=4096,x=1").unwrap();
        let passes = |form: &str| expected.is(form.replace("SIGNATURE", &expected.0).as_bytes());
        assert!(passes("SIGNATURE,x=1") && passes("SIGNATURE,x=1,y=a=b"));
        assert!(!passes("SIGNATUREx") && !passes("e=other-error,SIGNATURE") && !passes(""));

        let (verifier, client_key) =
            Verifier::with_client_key(ScramHash::Sha1, "pencil", b"salt", ITERATIONS);
        assert!(Challenge::new(&verifier, "user", "n,,m=1,n=user,r=c", "s").is_none());
        let (challenge, first) =
            Challenge::new(&verifier, "user", "n,,n=user,r=c,x=1", "s").unwrap();
        let transcript = format!("n=user,r=c,x=1,{first},c=biws,r=cs,y=2");
        let proof = BASE64.encode(verifier.mask(client_key.as_ref(), &transcript));
        let last = format!("c=biws,r=cs,y=2,p={proof}");
        assert!(challenge.check(&verifier, &last).is_some());
    }

    #[test]
    fn only_the_right_user_password_and_nonce_pass() {
        let verifier = Verifier::new(ScramHash::Sha512, "right", b"salt");
        let passes = |user, password, answered_nonce| {
            let credentials = &Credentials::new(user, password);
            let attempt = client(ScramHash::Sha512, credentials);
            let challenge =
                |nonce| Challenge::new(&verifier, "a=,b", &attempt.client_first(), nonce).unwrap();
            let (last, _) = attempt
                .client_final(challenge(answered_nonce).1.as_bytes())
                .unwrap();
            challenge("s").0.check(&verifier, &last).is_some()
        };
        assert!(passes("a=,b", "right", "s"));
        assert!(!passes("a=,b", "wrong", "s"));
        assert!(!passes("other", "right", "s"));
        assert!(!passes("a=,b", "right", "s2"));
    }

    #[test]
    fn a_client_refuses_a_foreign_nonce_and_odd_iteration_counts() {
        let credentials = &Credentials::new("user", "pencil");
        let attempt = client(ScramHash::Sha1, credentials);
        assert!(attempt.client_final(b"r=cs,s=AAAA,i=4096").is_some());
        for first in [
            "r=xs,s=AAAA,i=4096",
            "r=c,s=AAAA,i=4096",
            "r=cs,s=AAAA,i=1",
            "r=cs,s=AAAA,i=999999999",
        ] {
            assert!(attempt.client_final(first.as_bytes()).is_none(), "{first}");
        }
    }
}
