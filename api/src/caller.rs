//! Who is calling, and which things a path may name for them. What is not theirs does not exist.

use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use wakegate_lifecycle::{
    Account, Error, Owner, Pinned, Project, ProjectId, Receipt, Sandbox, SandboxId, Scope, SnapshotId, Token,
};

use crate::Api;
use crate::error::{Answer, ApiError, Code};
use crate::input::Query;

/// Lets the admin token act as another account.
const ACCOUNT_HEADER: &str = "x-wakegate-account";

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) owner: Owner,
    /// None for the admin token.
    pub(crate) token: Option<Token>,
    pub(crate) is_vercel: bool,
}

/// The sandbox that the path names.
pub(crate) struct Named(pub(crate) Arc<Sandbox>);

/// The same, for a call that runs something in it or reaches its files.
pub(crate) struct Inside(pub(crate) Arc<Sandbox>);

/// The same, for the calls that Vercel's SDKs make on a sandbox which they have already ended.
pub(crate) enum Remembered {
    Live(Arc<Sandbox>),
    Gone(Receipt),
}

/// The values of a route's `{parts}`.
pub(crate) struct PathParts(Option<RawPathParams>);

impl Caller {
    pub(crate) async fn authenticate(api: &Api, request: &Parts) -> Answer<Self> {
        let header = |name| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let presented = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let presented = presented.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let unknown = || ApiError::new(Code::Unauthorized, "send a valid token as `Authorization: Bearer TOKEN`");
        let (presented, accounts) = (presented.ok_or_else(unknown)?.1.trim(), api.sandboxes.accounts());
        let token = match api.admin.matches(presented) {
            true => None,
            false => Some(accounts.authenticate(presented).await?.ok_or_else(unknown)?),
        };
        let mut owner = token.as_ref().map_or_else(Owner::admin, |token| token.owner.clone());
        match header(ACCOUNT_HEADER).map(Account::parse) {
            None => {}
            Some(Some(account)) if account == owner.account => {}
            Some(_) if token.is_some() => return Err(forbidden("only the admin token can act as another account")),
            Some(Some(account)) if accounts.exists(&account).await? => owner.account = account,
            Some(_) => return Err(Error::NotFound("account").into()),
        }
        Ok(Self { owner, token, is_vercel: Query::of(&request.uri).is_from_vercel() })
    }

    pub(crate) fn require(&self, scope: Scope) -> Answer<()> {
        match &self.token {
            Some(token) if !token.scopes.contains(&scope) => {
                Err(forbidden(format_args!("the token lacks the scope {}", scope.as_str())))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn require_admin(&self) -> Answer<()> {
        self.token.as_ref().map_or(Ok(()), |_| Err(forbidden("this takes the admin token")))
    }

    /// The admin token, or one for the whole of its account.
    pub(crate) fn is_operator(&self) -> bool {
        self.owner == Owner::admin()
    }

    pub(crate) fn may_run_on(&self, api: &Api, backend: &str) -> Answer<()> {
        if self.token.is_some() && !api.sandboxes.isolates(backend) {
            return Err(forbidden(format_args!("the {backend} backend runs on the host, so it takes the admin token")));
        }
        Ok(())
    }

    pub(crate) async fn project(&self, api: &Api, id: ProjectId) -> Answer<Project> {
        let project = api.sandboxes.accounts().project(&self.owner.account, id).await?;
        if self.owner.covers(&project.as_owner()) {
            Ok(project)
        } else {
            Err(forbidden("the token is for another project"))
        }
    }

    pub(crate) async fn snapshot(&self, api: &Api, id: &str) -> Answer<Pinned> {
        let id = SnapshotId::parse(id.trim()).ok_or(Error::NotFound("snapshot"))?;
        Ok(api.sandboxes.snapshots().get(&self.owner, id).await?)
    }

    /// Completes when the token no longer counts.
    pub(crate) async fn dismissed(self, api: Api) {
        match &self.token {
            Some(token) => api.sandboxes.accounts().until_void(token).await,
            None => std::future::pending().await,
        }
    }

    fn sandbox(&self, api: &Api, id: &str) -> Option<Arc<Sandbox>> {
        api.sandboxes.get(SandboxId::parse(id)?).filter(|sandbox| self.owner.covers(&sandbox.record().owner))
    }

    /// A name counts within its Vercel project. One that was made outside any is found from all of them.
    async fn sandbox_named(&self, api: &Api, name: &str, namespace: Option<&str>) -> Answer<Option<Arc<Sandbox>>> {
        let named = api.sandboxes.named(&self.owner, name).await?;
        for namespace in [namespace, None] {
            let mut within = named.iter().filter(|sandbox| sandbox.record().recipe.namespace.as_deref() == namespace);
            match (within.next(), within.next()) {
                (Some(only), None) => return Ok(Some(only.clone())),
                (Some(_), Some(_)) => {
                    return Err(ApiError::new(Code::Conflict, "several sandboxes have this name; use an id"));
                }
                _ => {}
            }
        }
        Ok(self.sandbox(api, name))
    }
}

pub(crate) fn forbidden(reason: impl std::fmt::Display) -> ApiError {
    ApiError::new(Code::Forbidden, reason)
}

impl PathParts {
    /// Empty if it is missing, or not text.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.0.iter().flatten().find(|(key, _)| *key == name).map_or("", |(_, value)| value)
    }
}

impl FromRequestParts<Api> for PathParts {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Answer<Self> {
        Ok(Self(RawPathParams::from_request_parts(parts, api).await.ok()))
    }
}

impl FromRequestParts<Api> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Answer<Self> {
        parts.extensions.get().cloned().ok_or_else(|| ApiError::new(Code::Internal, "this route has no caller"))
    }
}

impl FromRequestParts<Api> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Answer<Self> {
        let caller = Caller::from_request_parts(parts, api).await?;
        let path = PathParts::from_request_parts(parts, api).await?;
        let found = match path.get("name") {
            "" => caller.sandbox(api, path.get("id")),
            name => caller.sandbox_named(api, name, Query::of(&parts.uri).get("projectId")).await?,
        };
        found.map(Self).ok_or_else(ApiError::no_sandbox)
    }
}

impl FromRequestParts<Api> for Inside {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Answer<Self> {
        let Named(sandbox) = Named::from_request_parts(parts, api).await?;
        Caller::from_request_parts(parts, api).await?.may_run_on(api, &sandbox.record().backend)?;
        Ok(Self(sandbox))
    }
}

impl FromRequestParts<Api> for Remembered {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Answer<Self> {
        let caller = Caller::from_request_parts(parts, api).await?;
        let path = PathParts::from_request_parts(parts, api).await?;
        if let Some(sandbox) = caller.sandbox(api, path.get("id")) {
            return Ok(Self::Live(sandbox));
        }
        let id = SandboxId::parse(path.get("id")).filter(|_| caller.is_vercel).ok_or_else(ApiError::no_sandbox)?;
        api.sandboxes.receipt(&caller.owner, id).await?.map(Self::Gone).ok_or_else(ApiError::no_sandbox)
    }
}
