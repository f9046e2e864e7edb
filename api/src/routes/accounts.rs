//! Accounts and their tokens.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Serialize;
use wakegate_lifecycle::{Account, ProjectId, Scope, Timestamp, Token};

use crate::Api;
use crate::caller::{Caller, PathParts};
use crate::error::{Answer, ApiError};
use crate::input::{Field, Fields, Kind, optional, required};
use crate::route::{MANAGE, Needs, Route, delete, get, post};
use crate::view::rfc3339;

const DEFAULT_SCOPES: [Scope; 4] = [Scope::Read, Scope::Write, Scope::Exec, Scope::Repositories];
const SCOPES: &[&str] =
    &["sandboxes:read", "sandboxes:write", "sandboxes:exec", "git_repositories:read", "account:manage"];
const TOKEN: &[Field] = &[
    optional("name", Kind::Text, "What it is for"),
    optional("scopes", Kind::List(&Kind::Word(SCOPES)), "No more than the caller has. Default: all but account:manage"),
    optional("project_id", Kind::Whole, "Confines it to one project"),
    optional("ttl_seconds", Kind::Whole, "Default: it lasts as long as the caller's"),
];

pub(super) fn routes() -> Vec<Route> {
    let name = [required("name", Kind::Text, Account::RULE)];
    vec![
        get("/v1/me", Needs::AnyToken, me, "Show what the token is").gives::<Me>(200),
        post("/v1/accounts", Needs::Admin, create, "Create an account").takes(&name).gives::<AccountView>(201),
        get("/v1/accounts", Needs::Admin, list, "List accounts").gives::<Accounts>(200),
        post("/v1/tokens", MANAGE, issue, "Create a token. Only this answer has its secret")
            .takes(TOKEN)
            .gives::<TokenView>(201),
        get("/v1/tokens", MANAGE, tokens, "List the account's tokens").gives::<Tokens>(200),
        delete("/v1/tokens/{token}", MANAGE, revoke, "Revoke a token, and end its streams").gives_nothing(204),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Me {
    account: String,
    /// Null for the admin token.
    token: Option<TokenView>,
}

#[derive(Serialize, JsonSchema)]
struct AccountView {
    name: String,
}

#[derive(Serialize, JsonSchema)]
struct Accounts {
    accounts: Vec<AccountView>,
}

#[derive(Serialize, JsonSchema)]
struct TokenView {
    id: String,
    name: String,
    account: String,
    project_id: Option<i32>,
    scopes: Vec<&'static str>,
    created_at: String,
    expires_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Tokens {
    tokens: Vec<TokenView>,
}

impl From<Token> for TokenView {
    fn from(token: Token) -> Self {
        Self {
            id: token.id,
            name: token.name,
            account: token.owner.account.to_string(),
            project_id: token.owner.project.map(|project| project.0),
            scopes: token.scopes.into_iter().map(Scope::as_str).collect(),
            created_at: rfc3339(token.created_at),
            expires_at: token.expires_at.map(rfc3339),
            token: None,
        }
    }
}

async fn me(caller: Caller) -> Json<Me> {
    Json(Me { account: caller.owner.account.to_string(), token: caller.token.map(TokenView::from) })
}

async fn create(State(api): State<Api>, mut fields: Fields) -> Answer<(StatusCode, Json<AccountView>)> {
    let account = fields.take_word("name", Account::RULE, Account::parse)?.ok_or_else(|| ApiError::required("name"))?;
    api.sandboxes.accounts().create(&account).await?;
    Ok((StatusCode::CREATED, Json(AccountView { name: account.to_string() })))
}

async fn list(State(api): State<Api>) -> Answer<Json<Accounts>> {
    let all = api.sandboxes.accounts().all().await?;
    Ok(Json(Accounts { accounts: all.iter().map(|account| AccountView { name: account.to_string() }).collect() }))
}

async fn issue(State(api): State<Api>, caller: Caller, mut fields: Fields) -> Answer<(StatusCode, Json<TokenView>)> {
    let scopes =
        fields.take_if("scopes", format_args!("a list of some of {}", SCOPES.join(", ")), |names: Vec<String>| {
            let named: Vec<Scope> =
                names.iter().map(|name| Scope::parse(&name.trim().to_lowercase())).collect::<Option<_>>()?;
            (!named.is_empty()).then(|| Vec::from_iter(Scope::ALL.into_iter().filter(|scope| named.contains(scope))))
        })?;
    let scopes = scopes.unwrap_or(DEFAULT_SCOPES.into());
    scopes.iter().try_for_each(|scope| caller.require(*scope))?;
    let owner = match fields.take("project_id", "a project's number")? {
        Some(_) if scopes.contains(&Scope::Manage) => {
            return Err(ApiError::field("scopes", "a project's token cannot manage the account"));
        }
        Some(id) => caller.project(&api, ProjectId(id)).await?.as_owner(),
        None => caller.owner.clone(),
    };
    let asked =
        fields.take_in("ttl_seconds", 1..=3_153_600_000)?.map(|secs| Timestamp::now().plus(Duration::from_secs(secs)));
    let expires_at = asked.into_iter().chain(caller.token.and_then(|token| token.expires_at)).min();
    let token = Token::new(fields.take_line("name")?.unwrap_or_default(), owner, scopes, expires_at);
    let secret = api.sandboxes.accounts().issue(&token).await?;
    Ok((StatusCode::CREATED, Json(TokenView { token: Some(secret.expose_secret().to_owned()), ..token.into() })))
}

async fn tokens(State(api): State<Api>, caller: Caller) -> Answer<Json<Tokens>> {
    let all = api.sandboxes.accounts().tokens(&caller.owner.account).await?;
    Ok(Json(Tokens { tokens: all.into_iter().map(TokenView::from).collect() }))
}

async fn revoke(State(api): State<Api>, caller: Caller, path: PathParts) -> Answer<StatusCode> {
    api.sandboxes.accounts().revoke(&caller.owner.account, path.get("token")).await?;
    Ok(StatusCode::NO_CONTENT)
}
