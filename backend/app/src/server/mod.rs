//! The server: on loopback, with every run and the model behind a token.

mod arrays;
pub mod live;
mod openai;
mod openapi;
mod refusal;
mod requests;
mod runs;
pub mod site;

use std::{
    io::Write,
    net::{Ipv4Addr, TcpListener},
    path::PathBuf,
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, anyhow, ensure};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
    serve::ListenerExt,
};
use subtle::ConstantTimeEq;
use tempfile::NamedTempFile;

use refusal::Refusal;

const DEFAULT_PORT: u16 = 8421;
const MAX_BODY: usize = 32 << 20;

/// The page runs only its own code. It may fetch from anywhere, since `?run=` names any host.
const POLICY: &str = "default-src 'none'; script-src 'self' 'wasm-unsafe-eval'; \
                      style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; connect-src * blob:";

pub struct Server {
    /// With the token.
    pub url: String,
    thread: JoinHandle<std::io::Result<()>>,
    launch_page: Option<NamedTempFile>,
}

impl Server {
    /// Serves from a thread of its own.
    pub fn start(
        runs: &[PathBuf],
        port: Option<u16>,
        token: Option<String>,
        live: Option<live::Live>,
    ) -> Result<Self> {
        let token = token.map_or_else(new_token, Ok)?;
        let fits_a_url = |c: char| c.is_ascii_alphanumeric() || "-._~".contains(c);
        ensure!(
            token.chars().all(fits_a_url),
            "LOOPLENS_TOKEN may hold only letters, digits and - . _ ~"
        );
        let bind = |port| {
            TcpListener::bind((Ipv4Addr::LOCALHOST, port))
                .with_context(|| format!("cannot listen on port {port}"))
        };
        let listener = port.map_or_else(|| bind(DEFAULT_PORT).or_else(|_| bind(0)), bind)?;
        listener.set_nonblocking(true)?;
        let url = format!("http://{}/?token={token}", listener.local_addr()?);

        let (live, guard) =
            (live.map(Arc::new), middleware::from_fn_with_state(Arc::from(token), check_token));
        let api = requests::router()
            .with_state(live.clone())
            .merge(runs::router(runs))
            .route("/openapi.json", get(async || Json(openapi::description())));
        let app = Router::new()
            .nest("/api", api.layer(guard.clone()))
            .nest(
                "/v1",
                openai::router()
                    .with_state(live)
                    .layer(guard)
                    .layer(middleware::map_response(openai::reword)),
            )
            .fallback(get(site::file))
            .layer(DefaultBodyLimit::max(MAX_BODY))
            .layer(middleware::map_response(harden));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = async {
            // A stream's small writes must not wait for the acknowledgement of the one before.
            let listener = tokio::net::TcpListener::from_std(listener)?
                .tap_io(|socket| _ = socket.set_nodelay(true));
            axum::serve(listener, app).await
        };
        Ok(Self { url, thread: thread::spawn(move || runtime.block_on(serve)), launch_page: None })
    }

    /// Other users can read a command line, so the browser is given a private page that redirects.
    /// If none opens, the printed address still serves.
    pub fn open_browser(&mut self) {
        let launch = || -> std::io::Result<NamedTempFile> {
            let mut page = NamedTempFile::with_suffix(".html")?;
            write!(page, r#"<meta http-equiv="refresh" content="0;url={}">"#, self.url)?;
            open::that_detached(page.path()).map(|()| page)
        };
        self.launch_page = launch().ok();
    }

    pub fn wait(self) -> Result<()> {
        Ok(self.thread.join().map_err(|_| anyhow!("the server stopped"))??)
    }
}

fn new_token() -> Result<String> {
    let half = || getrandom::u64().map_err(|error| anyhow!("cannot make a token: {error}"));
    Ok(format!("{:016x}{:016x}", half()?, half()?))
}

/// A browser never adds this header by itself, so another site cannot borrow the user's access.
async fn check_token(State(token): State<Arc<str>>, request: Request, next: Next) -> Response {
    let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match header.and_then(|value| value.split_once(' ')) {
        Some((scheme, given))
            if scheme.eq_ignore_ascii_case("bearer")
                && given.as_bytes().ct_eq(token.as_bytes()).into() =>
        {
            next.run(request).await
        }
        _ => {
            let message = "this needs the token that looplens printed, as a bearer token";
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], message)
                .into_response()
        }
    }
}

async fn harden(mut response: Response) -> Response {
    response.headers_mut().extend(
        [
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            (header::CACHE_CONTROL, "no-store"),
        ]
        .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    response
}
