//! What must hold whatever the weights.

use looplens_engine::Error;
use proptest::{prelude::*, test_runner::RngSeed};
use shared::{
    request::{Change, Edit, Sampling, Start, Stop},
    site::Loop,
};

use super::*;

pub fn tokens(count: usize) -> Vec<u32> {
    (0..count as u32).map(|i| (i * i + 7 * count as u32) % 384).collect()
}

pub fn edit(site: &str, positions: Spans, change: Change) -> Edit {
    Edit { site: site.parse().unwrap(), positions, change }
}

/// Samples, steers its last prompt token and reads, each in a way of its own.
pub fn busy(unit: usize, prompt: usize, reply: usize, loops: usize) -> Request {
    let push = Change::AddScaled((0..64).map(|i| ((i + unit) as f32).sin() / 20.0).collect());
    let sampling =
        Sampling { temperature: 1.0, top_p: 0.9, unit: unit as u64, ..Sampling::greedy(reply) };
    Request {
        tokens: tokens(prompt),
        loops: Some(loops),
        edits: vec![edit(&format!("resid.{}", unit % 4), (prompt - 1..prompt).into(), push)],
        taps: vec![
            tap(&format!("act.{}", unit % 3), Read::Values),
            tap("resid.1", Read::Readout { top: 2 }),
        ],
        sampling: (reply > 0).then_some(sampling),
        ..Request::default()
    }
}

#[test]
fn a_short_and_a_long_prompt_together_give_what_each_gives_alone() {
    let (_, mut engine) = load(&tiny());
    let requests = [busy(0, 3, 8, 4), busy(1, 30, 8, 4)];
    let alone = requests.clone().map(|request| run(&mut engine, request));
    assert_eq!(engine.run(requests).unwrap(), alone);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn any_batch_in_a_small_cache_gives_solo_results_bit_for_bit(
        shapes in prop::collection::vec((1..420usize, 0..12usize, 1..5usize), 2..7),
    ) {
        let (_, mut engine) = load(&ModelSettings { cache_tokens: Some(640), dtype: Dtype::F16, ..tiny() });
        let requests: Vec<_> = shapes.iter().enumerate().map(|(i, &(p, r, l))| busy(i, p, r, l)).collect();
        let alone: Vec<_> = requests.iter().map(|request| run(&mut engine, request.clone())).collect();
        prop_assert!(engine.run(requests).unwrap() == alone);
    }
}

#[test]
fn on_a_gpu_different_edits_per_row_replay_one_graph() {
    let (_, mut gpu) =
        load(&ModelSettings { device: Device::Wgpu, cache_tokens: Some(256), ..tiny() });
    gpu.set_wavefront_rows(1);
    let edited = |unit: usize| {
        let v: Vec<_> = (0..64).map(|i| ((i * (unit + 1)) as f32).sin() / 8.0).collect();
        let change = [Change::Add, Change::AddScaled, Change::ProjectOut][unit % 3](v);
        let sampling = Some(Sampling::greedy(12));
        Request {
            tokens: tokens(2),
            edits: vec![edit("resid.1", Spans::starting_at(3 * (unit % 3)), change)],
            sampling,
            ..Request::default()
        }
    };
    let outcomes = gpu.run((0..6).map(edited)).unwrap();
    // The prompts, then a first sight of the decoding pass, then its capture.
    assert_eq!((gpu.launches().passes, gpu.launches().replays), (12, 9));
    assert_eq!(outcomes, load(&tiny()).1.run((0..6).map(edited)).unwrap());
}

#[test]
fn forks_at_every_depth_share_a_batch_and_equal_whole_runs() {
    for device in [Device::Cpu, Device::Wgpu] {
        let (_, mut engine) = load(&ModelSettings { device, cache_tokens: Some(256), ..tiny() });
        let mut states = |layer: usize| -> Arc<[f32]> {
            let taps = vec![tap(&format!("resid.{layer}@3"), Read::Values)];
            let readings =
                run(&mut engine, Request { tokens: tokens(4), taps, ..Request::default() })
                    .readings;
            readings.iter().flat_map(|reading| reading.numbers()).copied().collect()
        };
        let start = |layer| Start {
            in_loop: Loop::from_index(2),
            layer,
            states: states(layer),
            loop_input: states(0),
        };
        let starts = [0, 1, 2, 3].map(start);
        let whole = [0, 1, 2, 3].map(|layer| Request {
            tokens: tokens(4),
            edits: vec![edit(
                &format!("resid.{layer}@3"),
                Spans::all(),
                Change::Add(vec![0.5; 64]),
            )],
            taps: vec![tap("logits@4", Read::Logits(vec![383, 0, 7]))],
            ..Request::default()
        });
        let (expected, before) = (engine.run(whole.clone()).unwrap(), engine.tally.core_rows);
        let forks = whole
            .into_iter()
            .zip(starts)
            .map(|(whole, start)| Request { start: Some(start), ..whole });
        assert_eq!(engine.run(forks).unwrap(), expected);
        // Each has the last loop, and 3, 2, 1 or 0 of the three layers of the one before.
        assert_eq!((engine.tally.core_rows - before).round(), 4.0 * 6.0);
    }
}

#[test]
fn requests_that_open_alike_compute_their_opening_once() {
    let (_, mut engine) = load(&tiny());
    let request = |unit: u32| Request {
        tokens: [tokens(100), vec![unit; 3]].concat(),
        // The last is edited within its second page, so it can share only its first.
        edits: Vec::from_iter((unit == 4).then(|| edit("v.0", (40..41).into(), Change::Zero))),
        taps: vec![Tap { positions: Spans::starting_at(99), ..tap("resid.2", Read::Values) }],
        sampling: Some(Sampling::greedy(1)),
        ..Request::default()
    };
    let alone = Vec::from_iter((0..5).map(|unit| run(&mut engine, request(unit))));
    let before = engine.tally.core_rows;
    assert_eq!(engine.run((0..5).map(request)).unwrap(), alone);
    assert_eq!(engine.tally.core_rows - before, 4.0 * f64::from(103 + 3 * 7 + 71));
}

#[test]
fn decoding_with_the_cache_equals_recomputing_at_eight_loops() {
    let (_, mut engine) = load(&ModelSettings { loops: Some(8), ..tiny() });
    let greedy = |tokens, count| Request {
        tokens,
        sampling: Some(Sampling::greedy(count)),
        ..Request::default()
    };
    let mut text = tokens(20);
    for token in run(&mut engine, greedy(text.clone(), 24)).tokens {
        assert_eq!(run(&mut engine, greedy(text.clone(), 1)).tokens, [token]);
        text.push(token);
    }
}

#[test]
fn a_stop_token_ends_the_reply_and_the_cap_cuts_it_off() {
    let (_, mut engine) = load(&tiny());
    let mut until = |stop| {
        let sampling = Some(Sampling { stop, ..Sampling::greedy(9) });
        run(&mut engine, Request { tokens: tokens(5), sampling, ..Request::default() })
    };
    let capped = until(Vec::new());
    assert_eq!((capped.tokens.len(), capped.stop), (9, Some(Stop::Length)));
    let stopped = until(vec![capped.tokens[0]]);
    assert_eq!((stopped.tokens, stopped.stop), (vec![capped.tokens[0]], Some(Stop::Stop)));
}

#[test]
fn each_edit_does_its_arithmetic_at_its_positions_only() {
    let (_, mut engine) = load(&tiny());
    let v: Vec<_> = (0..64).map(|i| (i as f32).cos()).collect();
    let mut edited = |edits| {
        let taps = [Read::Values, Read::Norm, Read::Project(v.clone())]
            .map(|read| tap("k.1@2", read))
            .into();
        run(&mut engine, Request { tokens: tokens(2), edits, taps, ..Request::default() }).readings
    };
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let clean = edited(Vec::new());
    let h = clean[3].numbers();
    let mix = |a: f32, b: f32| h.iter().zip(&v).map(|(h, v)| a * h + b * v).collect::<Vec<_>>();
    for (change, expected) in [
        (Change::Add(v.clone()), mix(1.0, 1.0)),
        (Change::AddScaled(v.clone()), mix(1.0, dot(h, h).sqrt())),
        (Change::ProjectOut(v.clone()), mix(1.0, -dot(h, &v) / dot(&v, &v))),
        (Change::Replace(v.clone()), mix(0.0, 1.0)),
        (Change::Zero, mix(0.0, 0.0)),
    ] {
        let readings = edited(vec![edit("k.1@2", (1..2).into(), change)]);
        assert_eq!(readings[..3], clean[..3]);
        let got: Vec<_> =
            readings[3..].iter().flat_map(|reading| reading.numbers()).copied().collect();
        let reduced = [dot(&expected, &expected).sqrt(), dot(&expected, &v)];
        assert_close("edit", &got, &[&expected[..], &reduced].concat(), 1e-3);
    }
}

#[test]
fn scaling_a_state_does_not_change_its_readout() {
    let (_, mut engine) = load(&tiny());
    let taps = vec![tap("resid.2@1", Read::Values), tap("resid.2@1", Read::Readout { top: 3 })];
    let request = Request { tokens: tokens(1), taps, ..Request::default() };
    let clean = run(&mut engine, request.clone()).readings;
    let tenfold = Change::Replace(clean[0].numbers().iter().map(|x| 10.0 * x).collect());
    let scaled = run(
        &mut engine,
        Request { edits: vec![edit("resid.2@1", Spans::all(), tenfold)], ..request },
    );
    let logits = |reading: &shared::request::Reading| {
        Vec::from_iter(reading.readout().unwrap().top.iter().map(|top| top.1))
    };
    assert_close("readout", &logits(&scaled.readings[1]), &logits(&clean[1]), 1e-4);
}

#[test]
fn an_overflow_is_an_error_and_leaves_the_engine_sound() {
    let (_, mut engine) = load(&ModelSettings { dtype: Dtype::F16, ..tiny() });
    let before = run(&mut engine, busy(0, 5, 3, 4));
    let huge = edit("v.0", Spans::all(), Change::Replace(vec![1e6; 64]));
    let failed = engine.run([Request { edits: vec![huge], ..busy(0, 60, 3, 4) }]);
    assert!(matches!(failed, Err(Error::NotFinite { .. })));
    assert_eq!(run(&mut engine, busy(0, 5, 3, 4)), before);
}

#[test]
fn a_request_that_can_never_fit_is_refused() {
    let (_, mut engine) = load(&ModelSettings { cache_tokens: Some(64), ..tiny() });
    assert!(matches!(
        engine.run([busy(0, 60, 10, 4)]),
        Err(Error::PastCache { tokens: 69, fits: 64 })
    ));
}

#[test]
fn one_request_s_overflow_leaves_the_others_running() {
    let (_, mut engine) = load(&ModelSettings { dtype: Dtype::F16, ..tiny() });
    let huge = edit("v.0", Spans::starting_at(6), Change::Replace(vec![1e6; 64]));
    let requests = [Request { edits: vec![huge], ..busy(0, 5, 9, 4) }, busy(1, 5, 9, 4)];
    let (mut tokens, mut failed) = (Vec::new(), Vec::new());
    let ended = engine.stream_unless(
        requests,
        |_| false,
        |id, update| {
            update.map_or_else(
                |_| failed.push(id),
                |update| tokens.extend(update.token.filter(|_| id == 1)),
            );
            Ok::<_, Error>(())
        },
    );
    assert!(ended.is_ok() && failed == [0]);
    assert_eq!(tokens, run(&mut engine, busy(1, 5, 9, 4)).tokens);
}

#[test]
fn an_overflow_does_not_reach_an_opening_that_is_shared() {
    let (_, mut engine) = load(&ModelSettings { dtype: Dtype::F16, ..tiny() });
    let sampling = Some(Sampling::greedy(3));
    let innocent = Request { tokens: tokens(60)[..36].into(), sampling, ..Request::default() };
    let huge = edit("v.0", (40..41).into(), Change::Add(vec![1e6; 64]));
    let mut beside = Vec::new();
    let requests =
        [Request { tokens: tokens(60), edits: vec![huge], ..innocent.clone() }, innocent.clone()];
    let ended = engine.stream_unless(
        requests,
        |_| false,
        |id, update| {
            if id == 0 { Ok(()) } else { update.map(|update| beside.extend(update.token)) }
        },
    );
    assert!(ended.is_ok() && beside == run(&mut engine, innocent).tokens);
}
