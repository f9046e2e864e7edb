//! `/openapi.json`, made from the routes.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::error::ErrorBody;
use crate::input::{Field, Kind};
use crate::route::{Content, Needs, Route, Terms};

pub(crate) fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12().for_serialize();
    let mut schemas =
        settings.with(|settings| settings.definitions_path = "/components/schemas".into()).into_generator();
    let mut paths = json!({});
    for Route { terms, .. } in routes {
        paths[&terms.path][terms.method] = operation(terms, &mut schemas);
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Wakegate", "version": env!("CARGO_PKG_VERSION") },
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}

fn operation(terms: &Terms, schemas: &mut SchemaGenerator) -> Value {
    let in_path = terms.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let in_path =
        in_path.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
    let in_query = terms.query.iter().map(|field| {
        json!({
            "name": field.name, "in": "query", "required": field.is_required, "description": field.meaning,
            "schema": schema(field.kind),
        })
    });
    let error = json!({ "application/problem+json": { "schema": schemas.subschema_for::<ErrorBody>() } });
    let mut responses = json!({ "default": { "description": "An error", "content": error } });
    for (status, content) in &terms.answers {
        let response = &mut responses[status.to_string()];
        response["description"] = "Success".into();
        match content {
            Content::Empty => {}
            Content::Json(schema) => response["content"]["application/json"] = json!({ "schema": schema(schemas) }),
            Content::Media(media_type) => response["content"][media_type] = json!({}),
        }
    }
    let words = terms.path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut operation = json!({
        "operationId": Vec::from_iter([terms.method].into_iter().chain(words)).join("_"),
        "summary": terms.summary,
        "parameters": Vec::from_iter(in_path.chain(in_query)),
        "responses": responses,
        "security": match terms.needs {
            Needs::Scope(scope) => json!([{ "token": [scope.as_str()] }]),
            Needs::Admin => json!([{ "token": ["admin"] }]),
            Needs::AnyToken => json!([{ "token": [] }]),
            Needs::Nothing => json!([]),
        },
    });
    if !terms.fields.is_empty() {
        operation["requestBody"]["content"]["application/json"] = json!({ "schema": object(&terms.fields) });
    }
    for media_type in terms.raw_body {
        operation["requestBody"]["content"][media_type] = json!({ "schema": { "type": "string", "format": "binary" } });
    }
    operation
}

fn object(fields: &[Field]) -> Value {
    let property = |field: &Field| {
        let mut schema = schema(field.kind);
        schema["description"] = field.meaning.into();
        (field.name.to_owned(), schema)
    };
    json!({
        "type": "object",
        "properties": Map::from_iter(fields.iter().map(property)),
        "required": Vec::from_iter(fields.iter().filter(|field| field.is_required).map(|field| field.name)),
        "additionalProperties": false,
    })
}

fn schema(kind: Kind) -> Value {
    match kind {
        Kind::Text => json!({ "type": "string" }),
        Kind::Word(words) => json!({ "type": "string", "enum": words }),
        Kind::Whole => json!({ "type": "integer", "minimum": 0 }),
        Kind::Number => json!({ "type": "number" }),
        Kind::Flag => json!({ "type": "boolean" }),
        Kind::List(item) => json!({ "type": "array", "items": schema(*item) }),
        Kind::TextMap => json!({ "type": "object", "additionalProperties": { "type": "string" } }),
        Kind::Object(fields) => object(fields),
        Kind::Either(one, other) => json!({ "anyOf": [schema(*one), schema(*other)] }),
        Kind::Any => json!({}),
    }
}
