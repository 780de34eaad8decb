//! One commit of a repository on the Hugging Face hub, through the usual cache.

use std::{
    env, fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use hf_hub::{
    HFClient, HFError, HFRepositorySync, RepoType,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
pub use hf_hub::{RepoTypeDataset as Dataset, RepoTypeModel as Model};
use sha2::{Digest, Sha256};

/// How long a download may stand still, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often a request is made again once a rate limit has passed.
const RETRIES: usize = 3;

/// Told a file's name, its bytes so far and its size.
pub type OnDownload = dyn Fn(&str, u64, u64) + Send + Sync;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Other(String),
}

pub struct Hub<T: RepoType> {
    repository: Arc<HFRepositorySync<T>>,
    revision: String,
    on_download: Arc<OnDownload>,
}

impl<T: RepoType + Send + Sync + 'static> Hub<T> {
    /// Fetches a first file, and returns its path. Every other file then comes from its commit.
    pub fn open(
        id: &str,
        revision: Option<&str>,
        first: &str,
        on_download: Arc<OnDownload>,
    ) -> Result<(Self, PathBuf), Failure> {
        let is_word = |word: &str| {
            word.starts_with(char::is_alphanumeric)
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (owner, name) =
            id.split_once('/').filter(|(owner, name)| is_word(owner) && is_word(name)).ok_or(
                Failure::Other("it is neither a folder nor a hub id such as owner/name".into()),
            )?;
        let client = HFClient::builder().cache_dir(cache_folder()).build_sync().map_err(explain)?;
        let repository = Arc::new(client.repository(T::default(), owner, name));
        let mut hub = Self { repository, revision: revision.unwrap_or("main").into(), on_download };
        let missing =
            || Failure::Other(format!("the hub has no {first} under that name and revision"));
        let path = hub.fetch(first)?.ok_or_else(missing)?;
        // The cache keeps a commit's files in a folder of its name.
        let commit = path.ancestors().nth(first.split('/').count()).and_then(Path::file_name);
        hub.revision = commit.ok_or_else(missing)?.display().to_string();
        Ok((hub, path))
    }

    pub fn commit(&self) -> &str {
        &self.revision
    }

    pub fn cached(&self, file: &str) -> Result<PathBuf, HFError> {
        let request = self.repository.download_file().filename(file).revision(&self.revision);
        request.local_files_only(true).send()
    }

    /// The cache comes first, so that a model that is here starts at once and with no network.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>, Failure> {
        let mut found = self.cached(file);
        if matches!(found, Err(HFError::LocalEntryNotFound { .. })) && is_offline() {
            return Err(Failure::Unreachable(format!(
                "{file} is not in the cache, and HF_HUB_OFFLINE is set"
            )));
        }
        let mut retries = 0..RETRIES;
        loop {
            match found {
                // Another process is fetching the same file.
                Err(HFError::LocalEntryNotFound { .. } | HFError::CacheLockTimeout { .. }) => {}
                Err(HFError::RateLimited { retry_after: Some(wait), .. })
                    if wait <= PATIENCE && retries.next().is_some() =>
                {
                    thread::sleep(wait)
                }
                Err(HFError::EntryNotFound { .. }) => return Ok(None),
                found => return found.map(Some).map_err(explain),
            }
            found = self.download(file)?;
        }
    }

    /// The client has no time limit, so it works on a thread that can be left behind. The inner
    /// error is one that came before any of the file did.
    fn download(&self, file: &str) -> Result<Result<PathBuf, HFError>, Failure> {
        let (sender, news) = mpsc::channel();
        let (repository, name, revision) =
            (self.repository.clone(), file.to_string(), self.revision.clone());
        thread::spawn(move || {
            let request = repository.download_file().filename(name).revision(revision);
            sender
                .send(News::Ended(request.progress(Arc::new(Watcher(sender.clone()))).send()))
                .ok()
        });

        let patience = env::var("HF_HUB_DOWNLOAD_TIMEOUT")
            .ok()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok());
        let (patience, mut size, mut arrived, mut moved) =
            (patience.unwrap_or(PATIENCE), None, 0, Instant::now());
        loop {
            match (news.recv_timeout(patience.saturating_sub(moved.elapsed())), size) {
                (Ok(News::Started(bytes)), _) => (size, moved) = (Some(bytes), Instant::now()),
                (Ok(News::Arrived(bytes, of)), _) => {
                    (self.on_download)(file, bytes, of);
                    if std::mem::replace(&mut arrived, bytes) != bytes {
                        moved = Instant::now();
                    }
                }
                (Ok(News::Ended(Ok(path))), Some(size)) => {
                    return verify(&path, size).map(|()| Ok(path)).map_err(explain);
                }
                (Ok(News::Ended(Err(error @ HFError::Request { .. }))), Some(_)) => {
                    return Err(Failure::Other(format!("{file} broke off: {}", explain(error))));
                }
                (Ok(News::Ended(result)), _) => return Ok(result),
                (Err(RecvTimeoutError::Timeout), None) => {
                    return Err(Failure::Unreachable(format!(
                        "the hub did not answer within {patience:?}"
                    )));
                }
                (Err(_), _) => {
                    return Err(Failure::Other(format!(
                        "{file} stopped arriving for {patience:?}: try again"
                    )));
                }
            }
        }
    }
}

/// Where the hub's Python client has its cache. It takes a leading `~` for the home folder.
pub fn cache_folder() -> PathBuf {
    let named = hf_hub::resolve_cache_dir();
    named
        .strip_prefix("~")
        .ok()
        .zip(dirs::home_dir())
        .map_or(named.clone(), |(rest, home)| home.join(rest))
}

/// The variables and values that the hub's Python client takes.
fn is_offline() -> bool {
    let mut values = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].iter().flat_map(env::var);
    values.any(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

fn explain(error: HFError) -> Failure {
    match error {
        HFError::Request { source, .. } => {
            let causes =
                std::iter::successors(Some(&source as &dyn std::error::Error), |e| e.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            Failure::Unreachable(format!(
                "the hub cannot be reached ({cause}). Check the network, or give a path"
            ))
        }
        HFError::AuthRequired { .. } | HFError::RepoNotFound { .. } => Failure::Other(
            "the hub has no such repository, or it is private or gated and needs HF_TOKEN".into(),
        ),
        HFError::RateLimited { .. } => Failure::Other(
            "the hub limits how often it is asked (429). Wait five minutes, or set HF_TOKEN".into(),
        ),
        HFError::Forbidden { .. } => Failure::Other(
            "the hub refused access (403). If it is gated, accept its terms and set HF_TOKEN"
                .into(),
        ),
        _ => Failure::Other(error.to_string()),
    }
}

/// The client keeps whatever comes, even an error page. What has the wrong size is removed, and so
/// is a large file that does not have the SHA-256 by which the cache names it.
fn verify(path: &Path, size: u64) -> Result<(), HFError> {
    let blob = path.canonicalize()?;
    let (name, mut hash) = (blob.file_name().unwrap_or_default().to_string_lossy(), Sha256::new());
    let mut is_sound = size == 0 || size == blob.metadata()?.len();
    if is_sound && name.len() == 2 * Sha256::output_size() {
        read_in_pieces(&blob, |piece| hash.update(piece))?;
        is_sound =
            name == hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    }
    if is_sound {
        return Ok(());
    }
    fs::remove_file(&blob).and(fs::remove_file(path))?;
    Err(HFError::Other(format!("{} arrived damaged and was removed: try again", path.display())))
}

pub(crate) fn read_in_pieces(path: &Path, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let (mut file, mut piece) = (fs::File::open(path)?, vec![0; 1 << 20]);
    while let length @ 1.. = file.read(&mut piece)? {
        take(&piece[..length]);
    }
    Ok(())
}

enum News {
    /// With the size that the hub gave, or 0.
    Started(u64),
    /// Bytes so far, and in all.
    Arrived(u64, u64),
    Ended(Result<PathBuf, HFError>),
}

struct Watcher(mpsc::Sender<News>);

impl ProgressHandler for Watcher {
    fn on_progress(&self, event: &ProgressEvent) {
        let news = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                Some(News::Started(*total_bytes))
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.last().map(|file| News::Arrived(file.bytes_completed, file.total_bytes))
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => Some(News::Arrived(*bytes_completed, *total_bytes)),
            _ => None,
        };
        news.into_iter().for_each(|news| _ = self.0.send(news));
    }
}
