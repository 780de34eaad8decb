use anyhow::{Result, anyhow, bail};
use clap::Args;
use engine::{Checkpoint, Engine, check};
use serde_json::json;
use shared::{
    stats::percent,
    study::{Device, ModelSettings},
};

use studies::{folder::RunFolder, replay};

use crate::{
    options::{self, ModelOptions},
    progress,
    terminal::{self, row},
};

#[derive(Args)]
pub struct Check {
    /// Replay this run's token ids instead, and compare with its activations and probes
    #[arg(long, value_name = "RUN")]
    against: Option<String>,
    /// Check this run's model, with its settings
    #[arg(long, value_name = "RUN", conflicts_with = "against")]
    from: Option<String>,
    /// Only print each kernel's CUDA source for this head size, as JSON Lines
    #[arg(long, value_name = "HEAD_DIM", hide = true)]
    cuda_source: Option<usize>,
    #[command(flatten)]
    model: ModelOptions,
}

impl Check {
    pub fn run(self, json: bool) -> Result<()> {
        if let Some(head_dim) = self.cuda_source {
            return engine::cuda_sources(head_dim).try_for_each(|(kernel, source)| {
                Ok(terminal::json(&json!({"kernel": kernel, "source": source.map_err(|error| anyhow!("{kernel}: {error}"))?}))?)
            });
        }
        if let Some(run) = &self.against {
            return against(run, &self.model.alone(Some(run))?, json);
        }
        let devices = engine::devices();
        if !json {
            let rows = devices.iter().map(|(device, found)| {
                row![device, found.as_ref().unwrap_or_else(|reason| reason)]
            });
            terminal::table(&[vec![row!["device", "found"]], rows.collect()].concat())?;
        }

        let settings = self.model.alone(self.from.as_deref())?;
        let checkpoint = Checkpoint::open(&settings, progress::downloads())?;
        let mut chosen = options::load(&checkpoint, &settings)?;
        let on_cpu = ModelSettings {
            device: Device::Cpu,
            dtype: chosen.dtype,
            cache_tokens: Some(1024),
            ..settings
        };
        let comparison = check::compare(&mut chosen, &mut Engine::load(&checkpoint, &on_cpu)?)?;
        let fault = comparison.fault();
        if json {
            let devices = devices.iter().map(|(device, found)| json!({"device": device, "name": found.as_ref().ok(), "problem": found.as_ref().err()}));
            terminal::json(
                &json!({"devices": Vec::from_iter(devices), "device": chosen.device, "agrees": fault.is_none(), "comparison": comparison}),
            )?;
        } else {
            let rows =
                comparison.differences.iter().map(|d| row![d.what, format!("{:.1e}", d.relative)]);
            let title = format!(
                "{} beside the CPU, where {:.0e} is allowed",
                chosen.device, comparison.tolerance
            );
            terminal::titled(&title, row!["site", "largest relative difference"], rows)?;
        }
        match fault {
            Some(fault) => bail!("{} disagrees with the CPU: {fault}", chosen.device),
            None => eprintln!("They agree, and so do all {} sampled tokens", comparison.draws),
        }
        Ok(())
    }
}

fn against(run: &str, settings: &ModelSettings, json: bool) -> Result<()> {
    let run = RunFolder::open(run.as_ref())?;
    let mut engine = options::load(&Checkpoint::open(settings, progress::downloads())?, settings)?;
    let mut bar = progress::Bar::new("replaying", 0.0);
    let sites = replay::compare(&run, &mut engine, move |share, tokens| {
        bar.update(share, tokens, "tokens")
    })?;
    let fault = sites.iter().find(|site| !site.agrees());
    if json {
        terminal::json(
            &json!({"agrees": fault.is_none(), "tolerance": replay::TOLERANCE, "sites": sites}),
        )?;
    } else {
        let header = row!["site", "median", "99th percentile", "its probe on theirs", "on ours"];
        let rows = sites.iter().map(|site| {
            let [theirs, ours] =
                site.probe_accuracy.map(|both| both.map(percent)).unwrap_or_default();
            row![
                site.site,
                format!("{:.1e}", site.median),
                format!("{:.1e}", site.percentile_99),
                theirs,
                ours
            ]
        });
        terminal::titled(
            "Relative difference from the run's activations, in the worst loop",
            header,
            rows,
        )?;
    }
    fault.map_or(Ok(()), |site| {
        bail!(
            "{} differs from the run by a median of {:.1e} and a 99th percentile of {:.1e}, where {} and {} are allowed",
            site.site,
            site.median,
            site.percentile_99,
            replay::TOLERANCE,
            replay::TAIL_TOLERANCE
        )
    })
}
