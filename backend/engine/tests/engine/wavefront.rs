//! Wavefront decoding gives what plain decoding gives, in fewer steps when its guesses are good.

use looplens_engine::Tally;
use proptest::{prelude::*, test_runner::RngSeed};
use shared::request::{Change, Sampling};

use super::{
    invariants::{busy, edit, tokens},
    *,
};

/// So hot that the noise, which all loops share, decides most draws: guesses are right but not always.
fn guessable(unit: usize, prompt: usize, reply: usize, loops: usize) -> Request {
    let mut request = busy(unit, prompt, reply, loops);
    request
        .sampling
        .iter_mut()
        .for_each(|sampling| (sampling.temperature, sampling.top_p) = (12.0, 1.0));
    request.edits.push(edit("mlp_out.1@2", Spans::starting_at(prompt + 2), Change::Zero));
    request.taps.extend([
        tap("logits", Read::Readout { top: 2 }),
        tap("logits@1", Read::Norm),
        tap("logits", Read::Logits(vec![5, 6])),
        tap("attn_probs.0", Read::Values),
        tap("exit_gate", Read::Values),
    ]);
    request
}

fn decode(settings: &ModelSettings, rows: usize, requests: &[Request]) -> (Vec<Outcome>, Tally) {
    let (_, mut engine) = load(settings);
    engine.set_wavefront_rows(rows);
    (engine.run(requests.to_vec()).unwrap(), engine.tally)
}

#[test]
fn good_guesses_save_steps_and_change_nothing() {
    for device in [Device::Cpu, Device::Wgpu] {
        let settings = ModelSettings { device, cache_tokens: Some(256), ..tiny() };
        let request = [guessable(0, 20, 40, 4)];
        let [(plain, slow), (guessed, fast)] = [1, 4].map(|rows| decode(&settings, rows, &request));
        assert!(plain == guessed);
        assert_eq!(slow.decoding_steps, 4 * 39);
        assert!(fast.decoding_steps < 2 * 39 && fast.agreed[0] < fast.guessed, "{fast:?}");
    }
}

#[test]
fn on_a_gpu_most_steps_replay_a_graph() {
    let (_, mut gpu) =
        load(&ModelSettings { device: Device::Wgpu, cache_tokens: Some(256), ..tiny() });
    run(&mut gpu, Request { taps: Vec::new(), edits: Vec::new(), ..guessable(0, 2, 60, 4) });
    assert!(
        gpu.tally.guessed > 50 && gpu.launches().replays > gpu.launches().passes * 3 / 4,
        "{:?}",
        gpu.launches()
    );
}

#[test]
fn bad_guesses_are_soon_given_up() {
    let sampling = Some(Sampling::greedy(100));
    let scramble = |n: usize| {
        edit(
            &format!("loop_out@{n}"),
            Spans::all(),
            Change::Add((0..64).map(|i| 9.0 * ((i * n) as f32).sin()).collect()),
        )
    };
    let request = [Request {
        tokens: tokens(5),
        edits: (1..=4).map(scramble).collect(),
        sampling,
        ..Request::default()
    }];
    let [(plain, slow), (guessed, tried)] = [1, 4].map(|rows| decode(&tiny(), rows, &request));
    assert_eq!(plain, guessed);
    assert!(tried.guessed > 0 && tried.core_rows < 1.05 * slow.core_rows, "{tried:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn any_mix_of_requests_and_stops_equals_plain_decoding(
        shapes in prop::collection::vec((1..70usize, 1..40usize, 2..9usize, 0..30u32), 1..5),
        rows in 2..17usize,
    ) {
        let request = |(unit, &(prompt, reply, loops, stops))| {
            let mut request = guessable(unit, prompt, reply, loops);
            request.sampling.iter_mut().for_each(|sampling| sampling.stop.extend(0..stops));
            request
        };
        let requests: Vec<_> = shapes.iter().enumerate().map(request).collect();
        let settings = ModelSettings { cache_tokens: Some(288), dtype: Dtype::F16, ..tiny() };
        prop_assert!(decode(&settings, rows, &requests).0 == decode(&settings, 1, &requests).0);
    }
}
