//! A request's outcome as named `.npy` files. `docs/api.md` lists them.

use engine::{Outcome, checkpoint::Tokenizer};
use shared::{
    geometry::Geometry,
    npy,
    request::{Read, Reading, Readout, Request, Stop, Tap},
    site::{Part, Point},
};

type Arrays = Vec<(String, Vec<u8>)>;

/// `names` has one for each tap.
pub fn of(
    request: &Request,
    names: &[String],
    outcome: &Outcome,
    model: &Geometry,
    tokenizer: &Tokenizer,
) -> Arrays {
    let ids = |ids: &[u32]| npy::file(&[ids.len()], bytemuck::cast_slice::<u32, i32>(ids));
    let text = tokenizer.decode(outcome.words());
    let mut arrays = vec![
        ("prompt_ids".into(), ids(&request.tokens)),
        ("ids".into(), ids(&outcome.tokens)),
        ("text".into(), npy::file(&[text.len()], text.as_bytes())),
        ("cut_off".into(), npy::file(&[], &[u8::from(outcome.stop == Some(Stop::Length))])),
    ];
    let mut by_tap = vec![Vec::new(); request.taps.len()];
    outcome.readings.iter().for_each(|reading| by_tap[reading.tap].push(reading));
    for ((tap, name), readings) in request.taps.iter().zip(names).zip(by_tap) {
        let positions: Vec<_> = readings
            .iter()
            .step_by(model.entries(tap.site))
            .map(|reading| reading.position as u32)
            .collect();
        arrays.push((format!("{name}/positions"), ids(&positions)));
        let shape = [positions.len(), model.entries(tap.site)];
        match tap.read {
            Read::Readout { top } => arrays.extend(readouts(name, shape, top, &readings)),
            _ => arrays.push((name.clone(), numbers(tap, shape, &readings, model))),
        }
    }
    arrays
}

fn numbers(tap: &Tap, shape: [usize; 2], readings: &[&Reading], model: &Geometry) -> Vec<u8> {
    // Each head's attention is padded with zeros to the last position that was read.
    let keys = readings.last().map_or(0, |last| last.position + 1);
    let (rows, inner) = match (&tap.read, tap.site.point) {
        (Read::Values, Point::Layer(Part::AttnProbs, _)) => (model.heads, vec![model.heads, keys]),
        (Read::Values, point) => (1, vec![model.width(point)]),
        (Read::Logits(tokens), _) => (1, vec![tokens.len()]),
        _ => (1, Vec::new()),
    };
    let (width, mut values) = (inner.last().copied().unwrap_or(1), Vec::new());
    for row in readings
        .iter()
        .flat_map(|reading| reading.numbers().chunks((reading.numbers().len() / rows).max(1)))
    {
        values.extend(row);
        values.resize(values.len() + width - row.len(), 0.0);
    }
    npy::file::<f32>(&[&shape[..], &inner].concat(), &values)
}

fn readouts(
    name: &str,
    shape @ [positions, loops]: [usize; 2],
    top: usize,
    readings: &[&Reading],
) -> Arrays {
    let all = || readings.iter().filter_map(|reading| reading.readout());
    let each = |pick: fn(&Readout) -> f32| npy::file(&shape, &Vec::from_iter(all().map(pick)));
    let tops = all().flat_map(|readout| {
        readout.top.iter().map(|&(id, logit)| (id as i32, logit - readout.log_sum))
    });
    let (ids, log_probs): (Vec<_>, Vec<_>) = tops.unzip();
    let ranks =
        Vec::from_iter(all().map(|readout| readout.actual.map_or(0, |actual| actual.rank as i32)));
    let arrays = [
        ("top_ids", npy::file(&[positions, loops, top], &ids)),
        ("top_log_probs", npy::file(&[positions, loops, top], &log_probs)),
        ("kl", each(|readout| readout.kl)),
        ("log_prob", each(|readout| readout.actual.map_or(f32::NAN, |actual| actual.log_prob))),
        ("rank", npy::file(&shape, &ranks)),
    ];
    arrays.map(|(part, file)| (format!("{name}/{part}"), file)).into()
}
