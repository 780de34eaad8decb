use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use shared::site::SiteError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("{}, line {line}: {problem}", path.display())]
    Line { path: PathBuf, line: usize, problem: String },
    #[error(transparent)]
    Probe(#[from] shared::probe::trial::ProbeError),
    /// A setting that cannot be met.
    #[error("{0}")]
    Invalid(String),
}

impl From<SiteError> for Error {
    fn from(error: SiteError) -> Self {
        Self::Engine(error.into())
    }
}

impl Error {
    pub(crate) fn file(path: impl AsRef<Path>, problem: impl Display) -> Self {
        Self::File { path: path.as_ref().into(), problem: problem.to_string() }
    }

    pub(crate) fn line(path: impl AsRef<Path>, line: usize, problem: impl Display) -> Self {
        Self::Line { path: path.as_ref().into(), line, problem: problem.to_string() }
    }
}

/// Names the file that an error is about.
pub trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|problem| Error::file(path, problem))
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
