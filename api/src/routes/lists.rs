//! Lists of sandboxes. All clients share the filters, and each has its own way of paging.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;
use wakegate_lifecycle::{Class, Page, Position, ProjectId, Record, Sandbox, SandboxId, Selection, Timestamp};

use crate::Api;
use crate::caller::Caller;
use crate::error::{Answer, ApiError};
use crate::input::{Field, Kind, Query, TEXTS, optional};
use crate::route::{READ, Route, get};
use crate::view::SandboxView;
use crate::view::vercel::{NamedSandbox, Session};

pub(super) const MAX_PAGE_SIZE: usize = 100;
const STATES: &[&str] = &["creating", "running", "sleeping", "parked", "failed", "destroying"];

const FILTERS: &[Field] = &[
    optional("q", Kind::Text, "A part of the name, the id or the repository, in any letter case"),
    optional("keyword", Kind::Text, "The same"),
    optional("name", Kind::Text, "The whole name"),
    optional("namePrefix", Kind::Text, "The start of the name"),
    optional("state", Kind::List(&Kind::Word(STATES)), "Any of these"),
    optional("lifecycle", Kind::Word(&["ephemeral", "workspace"]), "The class"),
    optional("class", Kind::Word(&["ephemeral", "workspace"]), "The same"),
    optional("project_id", Kind::Whole, "The project"),
    optional("label", TEXTS, "KEY=VALUE, exact and case-sensitive. All must match"),
    optional("labels", TEXTS, "The same"),
    optional("metadata", TEXTS, "The same"),
    optional("tags", TEXTS, "The same, as KEY:VALUE"),
    optional("since", Kind::Whole, "Created at this Unix millisecond or later"),
    optional("until", Kind::Whole, "Created before it"),
];
pub(super) const PAGES: &[Field] = &[
    optional("page", Kind::Whole, "From 1"),
    optional("page_size", Kind::Whole, "Default: 20"),
    optional("limit", Kind::Whole, "The same"),
];
pub(super) const CURSORS: &[Field] = &[
    optional("limit", Kind::Whole, "Default 20, at most 100"),
    optional("cursor", Kind::Text, "The last page's pagination.next"),
    optional("sortOrder", Kind::Word(&["asc", "desc"]), "Default: desc"),
];

pub(super) fn routes() -> Vec<Route> {
    let more = [
        optional("cursor", Kind::Text, "The last page's next_cursor. Creations and deletions do not shift it"),
        optional("all", Kind::Flag, "The whole list in one answer"),
    ];
    let order = [optional("sortBy", Kind::Word(&["createdAt", "name"]), "Default: createdAt")];
    vec![
        get("/v1/sandboxes", READ, list, "List sandboxes, newest first")
            .filters(FILTERS)
            .query(PAGES)
            .query(&more)
            .gives::<List>(200),
        get("/v2/sandboxes", READ, named, "List sandboxes")
            .filters(FILTERS)
            .query(CURSORS)
            .query(&order)
            .gives::<NamedList>(200),
        get("/v2/sandboxes/sessions", READ, sessions, "List sessions: one a sandbox")
            .filters(FILTERS)
            .query(CURSORS)
            .gives::<Sessions>(200),
    ]
}

#[derive(Serialize, JsonSchema)]
struct List {
    sandboxes: Vec<SandboxView>,
    pagination: Numbered,
    next_cursor: Option<String>,
}

/// `next` and `prev` are page numbers. For Vercel's older SDK, `next` is a time to send as `until`.
#[derive(Serialize, JsonSchema)]
pub(super) struct Numbered {
    pub(super) count: usize,
    pub(super) next: Option<i64>,
    pub(super) prev: Option<i64>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Cursored {
    pub(super) count: usize,
    pub(super) next: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct NamedList {
    sandboxes: Vec<NamedSandbox>,
    pagination: Cursored,
}

#[derive(Serialize, JsonSchema)]
struct Sessions {
    sessions: Vec<Session>,
    pagination: Cursored,
}

type Condition<'a> = Box<dyn Fn(&Record) -> bool + 'a>;

fn conditions<'a>(caller: &'a Caller, query: &'a Query) -> Answer<Vec<Condition<'a>>> {
    let mut all: Vec<Condition<'a>> = Vec::new();
    let asked_project = query.parse("project_id", "a project's number")?.map(ProjectId);
    for project in [caller.owner.project, asked_project].into_iter().flatten() {
        all.push(Box::new(move |record| record.owner.project == Some(project)));
    }
    if let Some(namespace) = query.get("project").filter(|_| caller.is_vercel) {
        all.push(Box::new(move |record| record.recipe.namespace.as_ref().is_none_or(|own| own == namespace)));
    }
    for name in ["lifecycle", "class"] {
        if let Some(class) = query.word(name, "ephemeral or workspace", Class::parse)? {
            all.push(Box::new(move |record| record.class == class));
        }
    }
    let states =
        Vec::from_iter(query.all("state").flat_map(|list| list.split(',')).map(|state| state.trim().to_lowercase()));
    if !states.iter().all(|state| STATES.contains(&state.as_str())) {
        return Err(ApiError::field("state", format_args!("must be one of {}", STATES.join(", "))));
    }
    if !states.is_empty() {
        all.push(Box::new(move |record| states.iter().any(|state| state == record.state.name())));
    }
    for (name, separator) in [("label", '='), ("labels", '='), ("metadata", '='), ("tags", ':')] {
        for text in query.all(name) {
            let pair = text.split_once(separator).or_else(|| text.split_once([':', '=']));
            let (key, value) = pair.ok_or_else(|| ApiError::field(name, "must be KEY=VALUE"))?;
            all.push(Box::new(move |record| record.labels.get(key).is_some_and(|own| own == value)));
        }
    }
    for keyword in query.all("q").chain(query.all("keyword")).map(|keyword| keyword.trim().to_lowercase()) {
        all.push(Box::new(move |record| {
            let texts = [&record.name, &record.id.to_string(), record.recipe.repository.as_deref().unwrap_or_default()];
            texts.iter().any(|text| text.to_lowercase().contains(&keyword))
        }));
    }
    if let Some(name) = query.get("name") {
        all.push(Box::new(move |record| record.name == name));
    }
    if let Some(prefix) = query.get("namePrefix") {
        all.push(Box::new(move |record| record.name.starts_with(prefix)));
    }
    if let Some(times) = times(query)? {
        all.push(Box::new(move |record| times.contains(&record.created_at.0)));
    }
    Ok(all)
}

pub(super) fn times(query: &Query) -> Answer<Option<std::ops::Range<i64>>> {
    let (since, until) = (query.parse("since", "Unix milliseconds")?, query.parse("until", "Unix milliseconds")?);
    Ok(since.or(until).map(|_| since.unwrap_or(0)..until.unwrap_or(i64::MAX)))
}

pub(super) fn is_ascending(query: &Query) -> Answer<bool> {
    let order = query.word("sortOrder", "asc or desc", |word| ["desc", "asc"].iter().position(|known| *known == word));
    Ok(order? == Some(1))
}

fn select(api: &Api, caller: &Caller, query: &Query, wanted: Selection<'_>) -> Answer<Page> {
    let conditions = conditions(caller, query)?;
    let passes = |record: &Record| conditions.iter().all(|condition| condition(record));
    let filter = (!conditions.is_empty()).then_some(&passes as &dyn Fn(&Record) -> bool);
    Ok(api.sandboxes.page(&caller.owner.account, &Selection { filter, ..wanted }))
}

fn bad_cursor() -> ApiError {
    ApiError::field("cursor", "must be one that this list gave")
}

fn position(query: &Query) -> Answer<Option<Position>> {
    let parse = |(time, id): (&str, &str)| Some((Timestamp(time.parse().ok()?), SandboxId::parse(id)?));
    query.get("cursor").map(|cursor| cursor.split_once('.').and_then(parse).ok_or_else(bad_cursor)).transpose()
}

fn last(page: &Page) -> Option<Arc<Record>> {
    page.sandboxes.last().filter(|_| page.has_more).map(|sandbox| Arc::clone(&sandbox.record()))
}

fn cursor(page: &Page) -> Option<String> {
    last(page).map(|record| format!("{}.{}", record.created_at.0, record.id))
}

async fn list(State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<List>> {
    let ((number, size), after) = (query.page(MAX_PAGE_SIZE)?, position(&query)?);
    let is_whole = query.flag("all")? == Some(true);
    let (skip, take) = if is_whole { (0, usize::MAX) } else { ((number - 1) * size, size) };
    let page = select(&api, &caller, &query, Selection { after, skip, take, ..Selection::default() })?;
    let number = i64::try_from(number).ok().filter(|_| after.is_none() && !is_whole);
    let next = if caller.is_vercel { last(&page).map(|record| record.created_at.0) } else { number.map(|n| n + 1) };
    let view = |sandbox: &Arc<Sandbox>| SandboxView::new(sandbox, &sandbox.record(), api.sandboxes.site());
    Ok(Json(List {
        sandboxes: page.sandboxes.iter().map(view).collect(),
        pagination: Numbered {
            count: page.total,
            next: next.filter(|_| page.has_more),
            prev: number.filter(|number| *number > 1).map(|number| number - 1),
        },
        next_cursor: cursor(&page),
    }))
}

fn cursored(api: &Api, caller: &Caller, query: &Query) -> Answer<(Vec<Arc<Sandbox>>, Cursored)> {
    let (take, oldest_first) = (query.page(MAX_PAGE_SIZE)?.1, is_ascending(query)?);
    let by_name = query
        .word("sortBy", "createdAt or name", |word| ["createdat", "name"].iter().position(|known| *known == word))?;
    if by_name != Some(1) {
        let page = select(
            api,
            caller,
            query,
            Selection { oldest_first, after: position(query)?, take, ..Selection::default() },
        )?;
        let pagination = Cursored { count: page.total, next: cursor(&page) };
        return Ok((page.sandboxes, pagination));
    }
    let all = select(api, caller, query, Selection { take: usize::MAX, ..Selection::default() })?.sandboxes;
    // No name holds a line break, and it sorts before all that one can.
    let keyed = all.into_iter().map(|sandbox| (format!("{}\n{}", sandbox.record().name, sandbox.record().id), sandbox));
    Ok(page_by_key(keyed.collect(), query.get("cursor"), oldest_first, take))
}

/// A page of things that are sorted by a text, which is also the cursor.
pub(super) fn page_by_key<T>(
    mut all: Vec<(String, T)>,
    after: Option<&str>,
    ascending: bool,
    take: usize,
) -> (Vec<T>, Cursored) {
    let (count, order) = (all.len(), |a: &str, b: &str| if ascending { a.cmp(b) } else { b.cmp(a) });
    all.retain(|(key, _)| after.is_none_or(|after| order(key, after).is_gt()));
    all.sort_by(|(a, _), (b, _)| order(a, b));
    let next = all.get(take - 1).filter(|_| all.len() > take).map(|(key, _)| key.clone());
    (all.into_iter().take(take).map(|(_, item)| item).collect(), Cursored { count, next })
}

async fn named(State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<NamedList>> {
    let (found, pagination) = cursored(&api, &caller, &query)?;
    Ok(Json(NamedList {
        sandboxes: found.iter().map(|sandbox| NamedSandbox::new(&sandbox.record())).collect(),
        pagination,
    }))
}

async fn sessions(State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<Sessions>> {
    let (found, pagination) = cursored(&api, &caller, &query)?;
    Ok(Json(Sessions {
        sessions: found.iter().map(|sandbox| Session::new(sandbox, &sandbox.record())).collect(),
        pagination,
    }))
}
