//! Where a sandbox's first files come from.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use serde_json::Value;
use wakegate_lifecycle::{Error, Owner, Pinned, Project, Scope};
use wakegate_sources::{Archive, Git, Origin, Source, SourceError, SourceUrl};

use super::{Field, Fields, Kind, optional, required};
use crate::Api;
use crate::caller::Caller;
use crate::error::{Answer, ApiError};
use crate::expiring::Expiring;

/// Archives that wait to be named as a source.
pub(crate) type Uploads = Expiring<(Owner, Arc<File>), 900, 8>;

pub(crate) const FIELDS: &[Field] = &[
    required(
        "type",
        Kind::Word(&["git", "tarball", "upload", "snapshot", "none"]),
        "none keeps a project from seeding",
    ),
    optional("url", Kind::Text, "http or https. For git, the default is the project's repository"),
    optional("revision", Kind::Text, "A branch, a tag, another ref or a commit"),
    optional("depth", Kind::Whole, "How many commits to fetch. Default: all"),
    optional("username", Kind::Text, "For git, with password"),
    optional("password", Kind::Text, "Used once, and not kept"),
    optional("destination", Kind::Text, "A folder inside the work directory"),
    optional("strip_git_metadata", Kind::Flag, "Leaves .git out"),
    optional("git_connection_id", Kind::Any, "Refused: give the project a credential instead"),
    optional("upload_id", Kind::Text, "From POST /v1/uploads"),
    optional("snapshotId", Kind::Text, "The same as from_snapshot"),
];

pub(crate) enum Wanted {
    Files(Source),
    Snapshot(Box<Pinned>),
    Nothing,
}

/// The caller, and the project that the sandbox is in.
pub(crate) struct Context<'a> {
    pub(crate) api: &'a Api,
    pub(crate) caller: &'a Caller,
    pub(crate) project: Option<Project>,
}

impl Context<'_> {
    /// The field `source`, if it is there.
    pub(crate) async fn take(&self, fields: &mut Fields) -> Answer<Option<Wanted>> {
        if !fields.has("source") {
            return Ok(None);
        }
        self.read(fields.take_object("source", FIELDS)?, "source.").await.map(Some)
    }

    /// `prefix` comes before the name of each field.
    pub(crate) async fn read(&self, mut fields: Fields, prefix: &str) -> Answer<Wanted> {
        let name = |field: &str| format!("{prefix}{field}");
        let kind = fields.take_word(&name("type"), "a string", |word| Some(word.to_owned()))?.unwrap_or_default();
        let mut take_text = |field| fields.take::<String>(&name(field), "a string");
        let need = |field, text: Option<String>| text.ok_or_else(|| ApiError::required(&name(field)));
        let parse = |url: String| SourceUrl::parse(&url).map_err(|reason| ApiError::field(&name("url"), reason));
        let origin = match kind.as_str() {
            "git" => {
                let url = take_text("url")?.map(parse).transpose()?;
                Origin::Git(self.git(url, &mut fields, prefix)?)
            }
            "tarball" => Origin::Tarball(parse(need("url", take_text("url")?)?)?),
            "upload" => Origin::Upload(self.upload(&need("upload_id", take_text("upload_id")?)?)?),
            "snapshot" => {
                let pinned = self.caller.snapshot(self.api, &need("snapshotId", take_text("snapshotId")?)?).await?;
                return fields.refuse_rest("does not go with this type").map(|()| Wanted::Snapshot(Box::new(pinned)));
            }
            "none" => return fields.refuse_rest("does not go with this type").map(|()| Wanted::Nothing),
            _ => return Err(ApiError::field(&name("type"), "must be git, tarball, upload, snapshot or none")),
        };
        let destination = fields.take_path(&name("destination"))?.unwrap_or_default();
        if destination.starts_with('/') {
            return Err(ApiError::field(&name("destination"), "must be a relative path, inside the work directory"));
        }
        fields.refuse_rest("does not go with this type")?;
        Ok(Wanted::Files(Source { origin, destination }))
    }

    /// What a project gives a sandbox that names no source.
    pub(crate) fn of_project(&self) -> Answer<Option<Source>> {
        if self.project.as_ref().is_none_or(|project| project.repository.is_none()) {
            return Ok(None);
        }
        Ok(Some(Source {
            origin: Origin::Git(self.git(None, &mut Fields::default(), "")?),
            destination: String::new(),
        }))
    }

    fn git(&self, url: Option<SourceUrl>, fields: &mut Fields, prefix: &str) -> Answer<Git> {
        let name = |field: &str| format!("{prefix}{field}");
        if fields.take::<Value>(&name("git_connection_id"), "JSON")?.is_some() {
            return Err(ApiError::field(
                &name("git_connection_id"),
                "this server has none; give the project a credential",
            ));
        }
        let (login, revision) = (fields.take_login(prefix)?, take_revision(fields, &name("revision"))?);
        let depth = fields.take_in(&name("depth"), 1..=1_000_000)?;
        let strip_metadata = fields.take_flag(&name("strip_git_metadata"))?.unwrap_or(false);
        let own = self.project.as_ref().and_then(|project| project.repository.clone());
        match (
            own.filter(|own| url.as_ref().is_none_or(|url| login.is_none() && url.is_same_repository(&own.url))),
            url,
        ) {
            (Some(own), _) => {
                self.caller.require(Scope::Repositories)?;
                Ok(Git {
                    url: own.url,
                    revision: revision.or(own.revision),
                    depth,
                    login: login.or(own.login),
                    strip_metadata,
                })
            }
            (None, Some(url)) => Ok(Git { url, revision, depth, login, strip_metadata }),
            (None, None) => Err(ApiError::field(&name("url"), "is required, unless the project has a repository")),
        }
    }

    fn upload(&self, id: &str) -> Answer<Archive> {
        let upload = self.api.uploads.get(id).filter(|(owner, _)| self.caller.owner.covers(owner));
        let (_, file) = upload.ok_or(Error::NotFound("upload"))?;
        // Opened again, so that each use reads from its own position.
        let file = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
            .map_err(SourceError::from)
            .map_err(Error::from)?;
        Ok(Archive { file, strip_top: false })
    }
}

/// It becomes an argument of git's, where it must be neither an option nor a refspec.
pub(crate) fn take_revision(fields: &mut Fields, name: &str) -> Answer<Option<String>> {
    fields.take_if(name, "a branch, a tag, a ref or a commit", |text: String| {
        let text = text.trim();
        let is_plain = !text.starts_with(['-', '+']) && !text.contains([' ', ':', '*', '^', '~', '?', '[', '\\']);
        (super::values::is_line(text) && is_plain).then(|| text.to_owned())
    })
}
