//! Runs a study on Slurm: for each stage, a job array of shards and then a job that joins them.

use std::{
    env, fs,
    path::{self, Path},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use serde::Serialize;
use studies::{
    files::study,
    folder::{JOBS_FOLDER, STUDY_FILE},
    run::{self, Prepared},
};

use super::study::StudyOptions;
use crate::terminal::{self, row};

/// A script's arguments go to `looplens run`. Slurm starts a preempted job again by itself.
const SCRIPT: &str = r#"
export RAYON_NUM_THREADS=${RAYON_NUM_THREADS:-$SLURM_CPUS_ON_NODE}
if [ -n "$SLURM_ARRAY_TASK_ID" ]; then set -- "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"; fi
for attempt in 1 2 3; do
  "$looplens" run "$study" --out "$run" "$@" && exit
  echo "Attempt $attempt of 3 failed" >&2
  sleep "$attempt"
done
exit 1
"#;

#[derive(Args)]
pub struct Submit {
    /// A study file, or a preset
    study: String,
    /// The most jobs that share a stage
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    shards: u32,
    #[command(flatten)]
    options: StudyOptions,
    /// Passed to each sbatch, as in: -- --partition gpu --gres gpu:1
    #[arg(last = true, help_heading = "Slurm", value_name = "SBATCH OPTIONS")]
    sbatch: Vec<String>,
}

#[derive(Serialize)]
struct Job {
    name: String,
    id: String,
    /// If it is not the local one.
    cluster: Option<String>,
    tasks: usize,
}

struct Queue<'a> {
    /// Holds the script and the logs.
    folder: &'a Path,
    options: &'a [String],
    jobs: Vec<Job>,
}

impl Submit {
    pub fn run(self, json: bool) -> Result<()> {
        let is_ours = |option: &&String| {
            ["--array", "-a", "--wrap"].iter().any(|own| option.starts_with(own))
        };
        if let Some(option) = self.sbatch.iter().find(is_ours) {
            anyhow::bail!(
                "looplens makes the job arrays and their script, so it cannot pass on {option}"
            );
        }
        Command::new("sbatch")
            .arg("--version")
            .output()
            .context("cannot run sbatch. Is this a Slurm login node?")?;
        let prepared = self.options.prepare(&self.study)?;
        prepared.fetch()?;

        let jobs = path::absolute(&prepared.root)?.join(JOBS_FOLDER);
        let folder = jobs.join(run::unique_name("submission", |name| jobs.join(name).exists()));
        write_script(&prepared, &folder).with_context(|| folder.display().to_string())?;
        let mut queue = Queue { folder: &folder, options: &self.sbatch, jobs: Vec::new() };
        if let Err(error) = queue.fill(&prepared, self.shards as usize) {
            for Job { id, cluster, .. } in &queue.jobs {
                let _ = Command::new("scancel")
                    .args(cluster.iter().map(|name| format!("--clusters={name}")))
                    .arg(id)
                    .status();
            }
            return Err(error);
        }

        if json {
            return Ok(terminal::json(
                &serde_json::json!({"run": prepared.root, "logs": folder, "jobs": queue.jobs}),
            )?);
        }
        let rows = queue.jobs.iter().map(|job| row![job.id, job.name, job.tasks]);
        terminal::table(&[vec![row!["job", "does", "tasks"]], rows.collect()].concat())?;
        Ok(terminal::line(format!(
            "\nThe run will be in {}, and the logs in {}",
            prepared.root.display(),
            folder.display()
        ))?)
    }
}

fn write_script(prepared: &Prepared, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join(STUDY_FILE), study::to_toml(&prepared.study)?)?;
    let mut script = String::from("#!/bin/sh\nexport HF_HUB_OFFLINE=1\n");
    for (name, path) in [
        ("export HF_HUB_CACHE", engine::hub::cache_folder()),
        ("looplens", env::current_exe()?),
        ("study", folder.join(STUDY_FILE)),
        ("run", prepared.root.clone()),
    ] {
        script += &format!(
            "{name}={}\n",
            shlex::try_quote(path::absolute(path)?.to_str().context("a path is not UTF-8")?)?
        );
    }
    Ok(fs::write(folder.join("job.sh"), script + SCRIPT)?)
}

impl Queue<'_> {
    /// A join waits for its shards however they end, and does any unit that they left undone.
    fn fill(&mut self, prepared: &Prepared, shards: usize) -> Result<()> {
        let mut previous = self.submit("set-up", None, "", &["--set-up"])?;
        for (stage, units) in prepared.workload() {
            let (stage, after) = (stage.to_string(), format!("afterok:{previous}"));
            let array =
                self.submit(&stage, Some(shards.min(units)), &after, &["--until", &stage])?;
            previous = self.submit(
                &format!("join-{stage}"),
                None,
                &format!("{after},afterany:{array}"),
                &["--until", &stage],
            )?;
        }
        if prepared.study.second_opinion.is_some() {
            self.submit("second_opinion", None, &format!("afterok:{previous}"), &[])?;
        }
        Ok(())
    }

    /// Returns the job's id. A dependency that the user gives holds for the first job.
    fn submit(
        &mut self,
        name: &str,
        tasks: Option<usize>,
        after: &str,
        arguments: &[&str],
    ) -> Result<String> {
        // Slurm reads % in a log's path as a pattern, unless the path has a backslash, which it drops.
        let logs = self.folder.display().to_string();
        let (logs, task) = if logs.contains('\\') {
            (logs.replace('\\', r"\\"), "")
        } else {
            (logs.replace('%', "%%"), "-%a")
        };
        let mut sbatch = Command::new("sbatch");
        // From inside a job array, these would make a shard of every job.
        sbatch.env_remove("SLURM_ARRAY_TASK_ID").env_remove("SBATCH_ARRAY_INX");
        sbatch.args(["--parsable", "--requeue", "--kill-on-invalid-dep=yes", "--open-mode=append"]);
        sbatch.arg(format!("--job-name=looplens-{name}"));
        sbatch
            .arg(format!("--output={logs}/{name}{}.log", if tasks.is_some() { task } else { "" }));
        sbatch.args(self.options).args(tasks.map(|tasks| format!("--array=0-{}", tasks - 1)));
        sbatch.args((!after.is_empty()).then(|| format!("--dependency={after}")));
        let answer =
            sbatch.arg(self.folder.join("job.sh")).args(arguments).stdin(Stdio::null()).output()?;

        let printed = String::from_utf8_lossy(&answer.stdout);
        let (id, cluster) = printed
            .trim()
            .split_once(';')
            .map_or((printed.trim(), None), |(id, cluster)| (id, Some(cluster.into())));
        ensure!(
            answer.status.success() && id.parse::<u64>().is_ok(),
            "sbatch did not queue {name}: {}",
            String::from_utf8_lossy(&answer.stderr).trim()
        );
        self.jobs.push(Job {
            name: name.into(),
            id: id.into(),
            cluster,
            tasks: tasks.unwrap_or(1),
        });
        Ok(id.into())
    }
}
