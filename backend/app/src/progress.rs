//! Progress on standard error: a bar on a terminal, and a line now and then in a log.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use engine::{Engine, Outcome, Outcomes, hub::OnDownload};
use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use shared::{manifest::StageRecord, request::Request};
use studies::folder::Observer;

const STEPS: f64 = 1000.0;
const LOG_EVERY: Duration = Duration::from_secs(20);

pub struct Bar {
    label: String,
    bar: ProgressBar,
    /// The share that was done before this bar began.
    head_start: f64,
    count: u64,
    logged: Instant,
}

impl Bar {
    pub fn new(label: &str, head_start: f64) -> Self {
        let style = ProgressStyle::with_template("{prefix:>12.bold} {bar:24} {wide_msg}")
            .expect("a valid template");
        let bar = ProgressBar::new(STEPS as u64).with_style(style).with_prefix(label.to_string());
        Self { label: label.into(), bar, head_start, count: 0, logged: Instant::now() }
    }

    /// `share` of the work is done, after `count` more of `what`.
    pub fn update(&mut self, share: f64, count: usize, what: &str) {
        self.count += count as u64;
        let (seconds, gained) = (self.bar.elapsed().as_secs_f64(), share - self.head_start);
        let rate = self.count as f64 / seconds;
        let mut message = format!("{:.0}%", 100.0 * share);
        match what {
            _ if self.count == 0 => {}
            "bytes" => message += &format!(", {}/s", HumanBytes(rate as u64)),
            _ => message += &format!(", {rate:.0} {what}/s"),
        }
        if let Ok(left) = Duration::try_from_secs_f64(seconds * (1.0 - share) / gained) {
            message += &format!(", {} left", HumanDuration(left));
        }
        if self.bar.is_hidden() && self.logged.elapsed() > LOG_EVERY {
            eprintln!("{:>12} {message}", self.label);
            self.logged = Instant::now();
        }
        self.bar.set_message(message);
        self.bar.set_position((share * STEPS) as u64);
    }

    /// Runs `write` with the bar out of the way.
    pub fn aside<T>(&self, write: impl FnOnce() -> T) -> T {
        self.bar.suspend(write)
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// A bar for each file that is downloaded.
pub fn downloads() -> Arc<OnDownload> {
    let current: Mutex<Option<Bar>> = Mutex::default();
    Arc::new(move |file, done, total| {
        let Ok(mut current) = current.lock() else { return };
        current.take_if(|bar| bar.label != file || done >= total);
        if done < total {
            let bar = current.get_or_insert_with(|| Bar::new(file, 0.0));
            bar.update(
                done as f64 / total as f64,
                done.saturating_sub(bar.count) as usize,
                "bytes",
            );
        }
    })
}

/// A bar for each stage of a study.
#[derive(Default)]
pub struct Stages(Option<Bar>);

impl Observer for Stages {
    fn progress(&mut self, stage: &StageRecord, count: usize, what: &str) {
        let (label, share) = (stage.stage.to_string(), stage.units_done / stage.units as f64);
        self.0.take_if(|bar| bar.label != label || stage.finished);
        if stage.finished {
            eprintln!("{label:>12} done in {:.1} s", stage.seconds);
        } else {
            self.0.get_or_insert_with(|| Bar::new(&label, share)).update(
                share.min(1.0),
                count,
                what,
            );
        }
    }

    fn note(&mut self, message: &str) {
        self.0 = None;
        eprintln!("{message}");
    }
}

/// Runs requests under a progress bar, and prints each outcome once those before it are printed.
pub fn in_order(
    engine: &mut Engine,
    requests: Vec<Request>,
    mut print: impl FnMut(usize, Outcome) -> std::io::Result<()>,
) -> anyhow::Result<()> {
    let (mut bar, count) = (Bar::new("running", 0.0), requests.len() as f64);
    let (mut open, mut ended, mut next, mut done) = (Outcomes::default(), BTreeMap::new(), 0, 0.0);
    engine.stream(requests, |update| {
        done += update.share;
        bar.update(done / count, update.positions, "tokens");
        ended.extend(open.add(update));
        while let Some(outcome) = ended.remove(&next) {
            bar.aside(|| print(next, outcome))?;
            next += 1;
        }
        Ok(())
    })
}
