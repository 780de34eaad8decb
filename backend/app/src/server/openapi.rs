//! The API's OpenAPI description. Every schema in it is generated from a type.

use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};
use shared::api::{Event, Generate, Kept, ServedModel};

use super::openai::{
    answer::{Answer, ModelCard, Models},
    asked::{Chat, Completion},
};

const JSON: &str = "application/json";

pub fn description() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let types = &mut settings.into_generator();
    let (bytes, generate) =
        (json!({"application/octet-stream": {}}), content::<Generate>(types, &[JSON]));
    let (kept, answer) =
        (content::<Kept>(types, &[JSON]), content::<Answer>(types, &[JSON, "text/event-stream"]));
    let operations = [
        (
            "get",
            "/api/runs",
            "The names of the served runs",
            None,
            content::<Vec<String>>(types, &[JSON]),
        ),
        ("get", "/api/runs/{run}/{file}", "run.json, or a file that it lists", None, bytes.clone()),
        (
            "get",
            "/api/playground/{run}",
            "The results saved in a run",
            None,
            content::<Vec<Kept>>(types, &[JSON]),
        ),
        ("post", "/api/playground/{run}", "Save a result in a run", Some(kept), json!({})),
        (
            "get",
            "/api/model",
            "The served model",
            None,
            content::<Option<ServedModel>>(types, &[JSON]),
        ),
        (
            "post",
            "/api/generate",
            "Run a request, with a line of JSON per event",
            Some(generate.clone()),
            content::<Event>(types, &["application/x-ndjson"]),
        ),
        (
            "post",
            "/api/arrays",
            "Run a request, and get all its arrays as .npz",
            Some(generate.clone()),
            bytes.clone(),
        ),
        (
            "post",
            "/api/arrays/{name}",
            "Run a request, and get one array as .npy",
            Some(generate),
            bytes,
        ),
        ("get", "/api/openapi.json", "This description", None, json!({JSON: {}})),
        ("get", "/v1/models", "OpenAI's list of models", None, content::<Models>(types, &[JSON])),
        ("get", "/v1/models/{id}", "One model", None, content::<ModelCard>(types, &[JSON])),
        (
            "post",
            "/v1/completions",
            "OpenAI's completions",
            Some(content::<Completion>(types, &[JSON])),
            answer.clone(),
        ),
        (
            "post",
            "/v1/chat/completions",
            "OpenAI's chat completions",
            Some(content::<Chat>(types, &[JSON])),
            answer,
        ),
    ];

    let mut paths = json!({});
    for (method, path, summary, body, answer) in operations {
        let names =
            path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let parameters = names.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let responses = json!({"200": {"description": summary, "content": answer}, "default": {"description": "A refusal, with its reason"}});
        paths[path][method] = json!({"summary": summary, "parameters": Vec::from_iter(parameters), "responses": responses});
        if let Some(body) = body {
            paths[path][method]["requestBody"] = json!({"required": true, "content": body});
        }
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "looplens", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": types.take_definitions(true), "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}

fn content<T: JsonSchema>(types: &mut SchemaGenerator, media: &[&str]) -> Value {
    media.iter().map(|&kind| (kind, json!({"schema": types.subschema_for::<T>()}))).collect()
}
