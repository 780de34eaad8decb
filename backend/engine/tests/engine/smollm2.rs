//! SmolLM2-135M-Instruct, unlooped and replayed. The first run downloads it.

use shared::{positions::Interval, request::Sampling, study::ChatSettings};

use super::*;

fn settings(case: &serde_json::Value) -> ModelSettings {
    let replay = parse::<Option<[usize; 2]>>(&case["core"]).map(|[a, b]| Interval(a..b));
    ModelSettings {
        id: parse(&reference_json("smollm2.json")["model"]),
        loops: parse(&case["loops"]),
        replay_step: replay.as_ref().map(|_| parse(&case["step"])),
        replay,
        ..tiny()
    }
}

#[test]
fn reference_cases() {
    let json = reference_json("smollm2.json");
    for name in ["unlooped", "plain", "damped"] {
        let case = &json["cases"][name];
        let (checkpoint, mut engine) = load(&settings(case));
        let raw = ChatSettings::raw();
        let prompt = |key: &str, chat: &ChatSettings| {
            checkpoint.prompt(json[key].as_str().unwrap(), chat).unwrap()
        };
        let (ids, chat_ids) =
            (prompt("prompt", &raw), prompt("chat_user", &ChatSettings::default()));
        assert_eq!((&ids, &chat_ids), (&parse(&json["ids"]), &parse(&json["chat_ids"])));

        let output = tap(&format!("logits@{}", case["loops"]), Read::Readout { top: 5 });
        let scored = |tokens| Request { tokens, taps: vec![output.clone()], ..Request::default() };
        let greedy =
            |tokens| Request { tokens, sampling: Some(Sampling::greedy(24)), ..Request::default() };
        let requests =
            [scored(ids.clone()), scored(prompt("nll_text", &raw)), greedy(ids), greedy(chat_ids)];
        let [top, text, plain, chat] = &engine.run(requests).unwrap()[..] else { panic!() };

        let (ids, logits): (Vec<u32>, Vec<f32>) =
            top.readings.iter().flat_map(|r| r.readout().unwrap().top.clone()).unzip();
        assert_eq!(ids, parse::<Vec<Vec<u32>>>(&case["top5_ids"]).concat(), "{name}");
        assert_close(name, &logits, &parse::<Vec<Vec<f32>>>(&case["top5_logits"]).concat(), 2e-3);
        let losses: Vec<_> =
            text.readings.iter().filter_map(|r| r.readout()?.actual).map(|a| -a.log_prob).collect();
        assert_close(
            name,
            &[losses.iter().sum::<f32>() / losses.len() as f32],
            &[parse(&case["nll"])],
            1e-4,
        );
        assert_eq!(plain.tokens, parse::<Vec<u32>>(&case["greedy"]), "{name}");
        assert_eq!(chat.tokens, parse::<Vec<u32>>(&case["chat_greedy"]), "{name}");
        assert_eq!(checkpoint.tokenizer.decode(&chat.tokens), case["chat_greedy_text"]);
    }
}
