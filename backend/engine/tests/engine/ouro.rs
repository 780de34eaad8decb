//! Values from Ouro's authors' code, on a tiny model with random weights.

use shared::{
    request::{Change, Edit, Sampling},
    study::Thinking,
};

use super::*;

const TOLERANCE: f32 = 1e-3;

fn expected(name: &str) -> Vec<f32> {
    let file = std::fs::read(reference("ouro-tiny/expected.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&file).unwrap();
    bytemuck::pod_collect_to_vec(tensors.tensor(name).unwrap().data())
}

fn prompt() -> Request {
    Request {
        tokens: parse(&reference_json("ouro-tiny/expected.json")["ids"]),
        ..Request::default()
    }
}

/// The values of some sites, in the reference's order: by loop, site, then position.
fn values(engine: &mut Engine, request: Request, sites: &[&str]) -> Vec<f32> {
    let taps = sites.iter().map(|site| tap(site, Read::Values)).collect();
    let mut readings = run(engine, Request { taps, ..request }).readings;
    readings.sort_by_key(|reading| (reading.in_loop, reading.tap, reading.position));
    readings.iter().flat_map(|reading| reading.numbers()).copied().collect()
}

fn steered(scale: f32, change: fn(Vec<f32>) -> Change) -> Request {
    let vector = expected("steer_vector").iter().map(|u| scale * u).collect();
    let edit = Edit {
        site: "resid.2@2".parse().unwrap(),
        positions: Spans::all(),
        change: change(vector),
    };
    Request { edits: vec![edit], ..prompt() }
}

#[test]
fn residuals_logits_and_gates() {
    let (_, mut engine) = load(&tiny());
    for (name, request, sites) in [
        ("resid", prompt(), &["resid.0", "resid.1", "resid.2", "resid.3"][..]),
        ("loop_out", prompt(), &["loop_out"]),
        ("loop_logits", prompt(), &["logits"]),
        ("gate_logit", prompt(), &["exit_gate"]),
        ("logits_more_loops", Request { loops: Some(6), ..prompt() }, &["logits@6"]),
        ("logits_steered", steered(0.2, Change::AddScaled), &["logits@4"]),
        ("logits_steered_fixed", steered(0.2 * 11.09, Change::Add), &["logits@4"]),
    ] {
        assert_close(name, &values(&mut engine, request, sites), &expected(name), TOLERANCE);
    }
}

#[test]
fn sites_inside_a_layer() {
    let (_, mut engine) = load(&tiny());
    let names = "input_layernorm input_layernorm_2 post_attention_layernorm post_attention_layernorm_2 \
                 q k v q_rope k_rope attn_heads attn_out resid_mid gate up act mlp_out";
    for name in names.split_whitespace() {
        let got = values(&mut engine, prompt(), &[&format!("{name}.1@2")]);
        assert_close(name, &got, &expected(&format!("site.{name}")), TOLERANCE);
    }

    let (probs, n) = (expected("site.attn_probs"), prompt().tokens.len());
    let causal =
        (0..n).flat_map(|p| (0..4).map(move |head| (head * n + p) * n..=(head * n + p) * n + p));
    let causal: Vec<_> = causal.flat_map(|row| &probs[row]).copied().collect();
    assert_close(
        "attn_probs",
        &values(&mut engine, prompt(), &["attn_probs.1@2"]),
        &causal,
        TOLERANCE,
    );
}

#[test]
fn greedy_runs() {
    let (json, (_, mut engine)) = (reference_json("ouro-tiny/expected.json"), load(&tiny()));
    for (name, request) in
        [("greedy", prompt()), ("greedy_steered", steered(0.2, Change::AddScaled))]
    {
        let outcome = run(&mut engine, Request { sampling: Some(Sampling::greedy(32)), ..request });
        assert_eq!(outcome.tokens, parse::<Vec<u32>>(&json[name]), "{name}");
    }
}

#[test]
fn the_exit_gate_and_its_threshold() {
    let (json, (_, mut engine)) = (reference_json("ouro-tiny/expected.json"), load(&tiny()));
    let sampling = Some(Sampling { exit_threshold: Some(0.5), ..Sampling::greedy(32) });
    assert_eq!(
        run(&mut engine, Request { sampling, ..prompt() }).tokens,
        parse::<Vec<u32>>(&json["greedy_threshold"])
    );
}

#[test]
fn sixteen_bits_drift_no_more_than_the_original() {
    for (dtype, drift) in [(Dtype::F16, 0.06), (Dtype::Bf16, 0.44)] {
        let (_, mut engine) = load(&ModelSettings { dtype, ..tiny() });
        assert_close(
            "logits",
            &values(&mut engine, prompt(), &["logits"]),
            &expected("loop_logits"),
            drift,
        );
    }
}

#[test]
fn readouts_summarise_the_reference_logits() {
    let ((_, mut engine), logits, tokens) =
        (load(&tiny()), expected("loop_logits"), prompt().tokens);
    let log_probs = |index: usize, position: usize| {
        let row = &logits[(index * tokens.len() + position) * 384..][..384];
        let log_sum = row.iter().map(|x| x.exp()).sum::<f32>().ln();
        row.iter().map(|x| x - log_sum).collect::<Vec<_>>()
    };
    // The last residual goes through the final norm, so it reads the same as the loop's exit.
    let taps = ["logits", "resid.3"].map(|site| tap(site, Read::Readout { top: 1 })).into();
    let readings = run(&mut engine, Request { taps, ..prompt() }).readings;
    assert_eq!(readings.len(), 2 * 4 * tokens.len());
    for reading in readings {
        let (own, last) = (
            log_probs(reading.in_loop.unwrap().index(), reading.position),
            log_probs(3, reading.position),
        );
        let readout = reading.readout().unwrap();
        let kl = last.iter().zip(&own).map(|(p, q)| p.exp() * (p - q)).sum();
        let best = own.iter().copied().fold(f32::MIN, f32::max);
        assert_eq!(own[readout.top[0].0 as usize], best);
        assert_close(
            "readout",
            &[readout.kl, readout.top[0].1 - readout.log_sum],
            &[kl, best],
            TOLERANCE,
        );
        let next = tokens.get(reading.position + 1).map(|&token| own[token as usize]);
        assert_eq!(readout.actual.is_some(), next.is_some());
        if let Some((actual, next)) = readout.actual.zip(next) {
            let ahead = |margin: f32| own.iter().filter(|&&x| x > next + margin).count() as u32;
            assert!((ahead(TOLERANCE) + 1..=ahead(-TOLERANCE)).contains(&actual.rank));
            assert_close("log-probability", &[actual.log_prob], &[next], TOLERANCE);
        }
    }
}

#[test]
fn chat_renderings() {
    let (json, (checkpoint, _)) = (reference_json("ouro-tiny/expected.json"), load(&tiny()));
    for chat in json["chat"].as_array().unwrap() {
        let turns = chat["messages"].as_array().unwrap().iter();
        let turns: Vec<_> =
            turns.map(|m| (m["role"].as_str().unwrap(), m["content"].as_str().unwrap())).collect();
        let thinking = if chat["enable_thinking"] == true { Thinking::On } else { Thinking::Off };
        let text = checkpoint.render(&turns, thinking).unwrap();
        assert_eq!(text, chat["text"]);
        let ids = checkpoint.tokenizer.encode(&text).unwrap();
        assert_eq!(ids, parse::<Vec<u32>>(&chat["ids"]));
        assert_eq!(checkpoint.tokenizer.decode(&ids), text);
    }
    assert_eq!(
        [144, 119].map(|half_of_e_acute| checkpoint.tokenizer.piece(half_of_e_acute)),
        ["\\xC3", "\\xA9"]
    );
}
