//! Where a run's files come from: the looplens server, any static host, or the user's own disk.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use gloo_net::http::{Request, RequestBuilder, Response};
use leptos::prelude::{document, location, set_timeout, window};
use wasm_bindgen_futures::JsFuture;
use web_sys::{
    AbortController, FileList, Url,
    js_sys::{Promise, Reflect, encode_uri_component},
};

const TOKEN_KEY: &str = "looplens-token";
/// How often a host that answers 429 is asked again.
const RETRIES: u32 = 5;

#[derive(Clone, PartialEq)]
pub enum Source {
    /// A token is sent to the server that served this page, and to no other.
    Host { base: String, token: Option<String> },
    /// The blob address and size of each file, by its path.
    Files(Arc<BTreeMap<String, (String, u64)>>),
}

/// The API, if looplens served this page.
#[derive(Clone)]
pub struct Server(pub Option<Source>);

pub enum Origin {
    /// The API.
    Server(Source),
    /// One run.
    Static(Source),
}

impl Origin {
    /// Reads the address. A token moves from there to the browser's storage, so no copied link has it.
    pub fn of_page() -> Self {
        let search = location().search().unwrap_or_default();
        let mut query: BTreeMap<String, String> =
            serde_urlencoded::from_str(search.trim_start_matches('?')).unwrap_or_default();
        let storage = window().local_storage().ok().flatten();
        let given = query.remove("token");
        if let Some(token) = &given {
            // A frame may be denied storage. The token then lasts until the page is reloaded.
            let _ = storage.as_ref().map(|storage| storage.set_item(TOKEN_KEY, token));
            let rest = serde_urlencoded::to_string(&query).unwrap_or_default();
            let (path, hash) =
                (location().pathname().unwrap_or_default(), location().hash().unwrap_or_default());
            let address = format!("{path}{}{rest}{hash}", if rest.is_empty() { "" } else { "?" });
            let _ = window()
                .history()
                .and_then(|h| h.replace_state_with_url(&0.into(), "", Some(&address)));
        }
        let exported =
            || document().query_selector("meta[name=looplens-run]").ok()??.get_attribute("content");
        match query.remove("run").or_else(exported) {
            Some(url) => Self::Static(Source::at(&url)),
            None => Self::Server(Source::Host {
                base: "api".into(),
                token: given.or_else(|| storage?.get_item(TOKEN_KEY).ok()?),
            }),
        }
    }
}

impl Source {
    pub fn at(url: &str) -> Self {
        Self::Host {
            base: url.trim_end_matches("run.json").trim_end_matches('/').into(),
            token: None,
        }
    }

    /// Files that were dropped or picked. Those of a folder are named from inside it.
    pub fn of_files(files: &FileList) -> Self {
        let entry = |file: web_sys::File| {
            let path = Reflect::get(&file, &"webkitRelativePath".into())
                .ok()?
                .as_string()
                .unwrap_or_default();
            let path = path.split_once('/').map_or(file.name(), |(_, inside)| inside.into());
            Some((path, (Url::create_object_url_with_blob(&file).ok()?, file.size() as u64)))
        };
        Self::Files(Arc::new(
            (0..files.length()).filter_map(|index| entry(files.get(index)?)).collect(),
        ))
    }

    pub fn within(&self, folder: &str) -> Self {
        match self {
            Self::Host { token, .. } => {
                Self::Host { base: self.address(folder), token: token.clone() }
            }
            Self::Files(_) => self.clone(),
        }
    }

    fn address(&self, path: &str) -> String {
        match self {
            Self::Host { base, .. } => path.split('/').fold(base.clone(), |url, segment| {
                format!("{url}/{}", encode_uri_component(segment))
            }),
            Self::Files(files) => files.get(path).map_or("blob:".into(), |(url, _)| url.clone()),
        }
    }

    /// A static host gets no header that would need a CORS preflight, which some refuse.
    pub fn request(&self, method: fn(&str) -> RequestBuilder, path: &str) -> RequestBuilder {
        match self {
            Self::Host { token: Some(token), .. } => {
                method(&self.address(path)).header("Authorization", &format!("Bearer {token}"))
            }
            _ => method(&self.address(path)),
        }
    }

    async fn get(
        &self,
        path: &str,
        adjust: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, String> {
        for attempt in 0.. {
            let response = adjust(self.request(Request::get, path))
                .send()
                .await
                .map_err(|_| self.unreachable(path))?;
            match response.status() {
                200 | 206 | 416 => return Ok(response),
                429 if attempt < RETRIES => {
                    let asked = response
                        .headers()
                        .get("Retry-After")
                        .and_then(|seconds| seconds.parse().ok());
                    sleep(Duration::from_secs(asked.unwrap_or(1 << attempt).min(60))).await;
                }
                401 if matches!(self, Self::Host { base, .. } if base.starts_with("api")) => break,
                status => {
                    return Err(format!(
                        "The host answered {status} for {path}. Check the link, and that the run is still there."
                    ));
                }
            }
        }
        Err("This server needs its token. Open the address that looplens printed.".into())
    }

    fn unreachable(&self, path: &str) -> String {
        match self {
            Self::Files(_) => format!("What you picked has no {path}."),
            Self::Host { token: Some(_), .. } => format!(
                "Cannot fetch {path}. If looplens has stopped, start it with `looplens serve`."
            ),
            Self::Host { .. } => format!(
                "Cannot fetch {path}. Check the link, and that its host lets other sites read it (CORS)."
            ),
        }
    }

    /// The error says what to do next.
    pub async fn bytes(&self, path: &str) -> Result<Vec<u8>, String> {
        let transfer = Transfer::new();
        let response = self.get(path, |request| transfer.of(request)).await?;
        response.binary().await.map_err(|_| self.unreachable(path))
    }

    /// Part of a file of `size` bytes. None if the host ignores ranges or counts them in compressed
    /// bytes; nothing more is then downloaded.
    pub async fn range(
        &self,
        path: &str,
        range: Range<u64>,
        size: u64,
    ) -> Result<Option<Vec<u8>>, String> {
        let (header, transfer) =
            (format!("bytes={}-{}", range.start, range.end - 1), Transfer::new());
        let response =
            self.get(path, |request| transfer.of(request).header("Range", &header)).await?;
        // Another site's host may hide this header.
        let stated = response.headers().get("Content-Range");
        if response.status() != 206
            || stated.is_some_and(|stated| stated != format!("{}/{size}", header.replace('=', " ")))
        {
            return Ok(None);
        }
        Ok(response
            .binary()
            .await
            .ok()
            .filter(|bytes| bytes.len() as u64 == range.end - range.start))
    }

    /// JSON Lines read as a list.
    pub async fn json<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<T, String> {
        let mut bytes = self.bytes(path).await?;
        // Rewritten as one, since a second way of parsing would compile every type's reader twice.
        if path.ends_with(".jsonl") {
            let lines: Vec<_> = bytes
                .split(|&byte| byte == b'\n')
                .filter(|line| !line.trim_ascii().is_empty())
                .collect();
            bytes = [b"[", &lines.join(&b',')[..], b"]"].concat();
        }
        serde_json::from_slice(&bytes).map_err(|error| {
            format!("{path} is damaged ({error}). Running the study again makes it anew.")
        })
    }
}

/// Ends its download when it is dropped, as it is when the user cancels.
struct Transfer(Option<AbortController>);

impl Transfer {
    fn new() -> Self {
        Self(AbortController::new().ok())
    }

    fn of(&self, request: RequestBuilder) -> RequestBuilder {
        request.abort_signal(self.0.as_ref().map(AbortController::signal).as_ref())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.0.iter().for_each(AbortController::abort);
    }
}

async fn sleep(duration: Duration) {
    let _ = JsFuture::from(Promise::new(&mut |wake, _| {
        set_timeout(move || _ = wake.call0(&0.into()), duration)
    }))
    .await;
}
