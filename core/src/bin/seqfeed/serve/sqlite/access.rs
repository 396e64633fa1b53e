//! Keeps `serve --sqlite` from showing a database to those who could not read it, or could not before.
//!
//! The checks come before the attach, so that a run which is refused adds nothing.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::serve::ServeArguments;

/// The file that holds the last run's `Protection`. It is in the feed's folder, and a detach
/// removes it.
const FILE: &str = "serve.json";

/// What limits who can read a served feed, and which tables they get.
#[derive(Default, Serialize, Deserialize)]
pub struct Protection {
    has_user: bool,
    has_tls: bool,
    names_tables: bool,
}

impl Protection {
    /// Returns this run's protection. Fails if that is weaker than the last run's, or than the
    /// permissions of the database's file, unless an option allows it.
    pub fn check(database: &Path, arguments: &ServeArguments, has_user: bool) -> Result<Self> {
        let now = Self {
            has_user,
            has_tls: arguments.tls_cert.is_some(),
            names_tables: !arguments.table.is_empty(),
        };
        let shown = database.display();
        let database = fs::canonicalize(database)
            .with_context(|| format!("cannot watch {shown}: the database cannot be opened"))?;
        let mut folder = database.clone().into_os_string();
        folder.push("-seqfeed");
        let before = Self::read(&Path::new(&folder).join(FILE))?;
        if !has_user && !arguments.drop_user {
            let advice = "give --user and a password, or --drop-user to serve with no login";
            ensure!(!before.has_user, "{shown} was served with a user; {advice}");
            ensure!(
                is_public(&database)?,
                "other users cannot read {shown}, but could subscribe to it; {advice}"
            );
        }
        ensure!(
            !before.has_tls || now.has_tls || arguments.drop_tls,
            "{shown} was served with TLS; give --tls-cert and --tls-key, or --drop-tls to serve without it"
        );
        ensure!(
            !before.names_tables || now.names_tables,
            "only some tables of {shown} were served; name each with --table, or first run `seqfeed watch --detach`"
        );
        Ok(now)
    }

    fn read(path: &Path) -> Result<Self> {
        let read = || match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => anyhow::Ok(serde_json::from_slice(&bytes?)?),
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Saves durably. The caller has the feed attached, which keeps other writers out.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let save = || {
            let new = folder.join(format!("{FILE}.new"));
            let mut file = fs::File::create(&new)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.sync_all()?;
            fs::rename(new, folder.join(FILE))?;
            #[cfg(unix)]
            fs::File::open(folder)?.sync_all()?;
            anyhow::Ok(())
        };
        save().with_context(|| format!("cannot save {FILE} in {}", folder.display()))
    }
}

/// Whether the modes of a file and of the folders above it let every user read it.
#[cfg(unix)]
fn is_public(file: &Path) -> Result<bool> {
    use std::os::unix::fs::PermissionsExt;
    for path in file.ancestors() {
        let needed = if path == file { 0o004 } else { 0o001 };
        if fs::metadata(path)?.permissions().mode() & needed == 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Access lists are not read, so no file is known to be public.
#[cfg(not(unix))]
fn is_public(_: &Path) -> Result<bool> {
    Ok(false)
}
