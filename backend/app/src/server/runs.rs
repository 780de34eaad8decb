//! The runs that the server was given: their names, and the files that their manifests list.

use std::{fs, io::Write, path::PathBuf, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    http::StatusCode,
    response::IntoResponse,
    routing::get,
};
use shared::{api::Kept, manifest};
use studies::{
    folder::RunFolder,
    run::{opinions, unique_name},
};
use tower_http::services::ServeFile;

type Runs = Arc<Vec<(String, PathBuf)>>;

pub fn router(folders: &[PathBuf]) -> Router {
    let mut runs: Vec<(String, PathBuf)> = Vec::new();
    for folder in folders {
        let folder = folder.canonicalize().unwrap_or(folder.clone());
        let name = folder.file_name().unwrap_or_default().display().to_string();
        let study = RunFolder::open(&folder).map(|run| run.manifest.study).unwrap_or_default();
        let opinions = opinions::models(&study).into_iter().flat_map(|(own, _)| {
            let root = folder.join(opinions::FOLDER).join(&own).canonicalize().ok();
            Some((format!("{name}.{own}"), root.filter(|root| root.starts_with(&folder))?))
        });
        for (name, root) in [(name.clone(), folder.clone())].into_iter().chain(opinions) {
            runs.push((
                unique_name(&name, |name| runs.iter().any(|(taken, _)| taken == name)),
                root,
            ));
        }
    }
    Router::new()
        .route("/runs", get(names))
        .route("/runs/{run}/{*file}", get(file))
        .route("/playground/{run}", get(kept).post(keep))
        .with_state(Arc::new(runs))
}

async fn names(State(runs): State<Runs>) -> Json<Vec<String>> {
    Json(runs.iter().map(|(name, _)| name.clone()).collect())
}

async fn file(
    State(runs): State<Runs>,
    Path((run, file)): Path<(String, String)>,
    request: Request,
) -> Result<impl IntoResponse, StatusCode> {
    let root = root(&runs, &run)?;
    let (folder, asked) = (root.clone(), file.clone());
    let lists_it =
        move || RunFolder::open(&folder).is_ok_and(|run| run.manifest.file(&asked).is_some());
    let is_listed =
        file == manifest::PATH || tokio::task::spawn_blocking(lists_it).await.unwrap_or(false);
    // A run may come from someone else, with a manifest or a link that points out of its folder.
    let path =
        root.join(&file).canonicalize().ok().filter(|path| is_listed && path.starts_with(root));
    let mut service = ServeFile::new(path.ok_or(StatusCode::NOT_FOUND)?);
    service.try_call(request).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

fn root<'a>(runs: &'a Runs, run: &str) -> Result<&'a PathBuf, StatusCode> {
    runs.iter().find(|(name, _)| name == run).map(|(_, root)| root).ok_or(StatusCode::NOT_FOUND)
}

/// The user's own notes, so no stage owns them and no export carries them.
fn kept_path(runs: &Runs, run: &str) -> Result<PathBuf, StatusCode> {
    Some(root(runs, run)?.join("playground.jsonl"))
        .filter(|path| !path.is_symlink())
        .ok_or(StatusCode::FORBIDDEN)
}

async fn kept(
    State(runs): State<Runs>,
    Path(run): Path<String>,
) -> Result<Json<Vec<Kept>>, StatusCode> {
    let lines = fs::read_to_string(kept_path(&runs, &run)?).unwrap_or_default();
    Ok(Json(lines.lines().flat_map(serde_json::from_str).collect()))
}

async fn keep(
    State(runs): State<Runs>,
    Path(run): Path<String>,
    Json(kept): Json<Kept>,
) -> Result<(), StatusCode> {
    let file = fs::File::options().append(true).create(true).open(kept_path(&runs, &run)?);
    let line = format!("{}\n", serde_json::json!(kept));
    file.and_then(|mut file| file.write_all(line.as_bytes()))
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
