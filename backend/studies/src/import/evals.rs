//! The two banks' replies and scores. They have no token ids and no stop reasons.

use serde_json::{Value, json};
use shared::{
    results::evals::{EvalSummary, Grade, Question, REPLIES, Score, Sequence, Task, Verdict},
    stats::Estimate,
    study::{Store, Tier},
};

use super::Published;
use crate::{Result, experiments::evals, files::table, folder::Desk};

pub fn import(published: &Published, summary: &Value, desk: &mut Desk) -> Result<()> {
    let model = desk.folder.manifest.model.geometry.clone();
    let (mut replies, mut scores, mut seconds) = (Vec::new(), Vec::new(), 0.0);
    for (name, right) in [("gsm8k", "correct"), ("mbpp", "passed")] {
        let records = published
            .find(&format!("{name}_results.jsonl"))?
            .map(|path| table::read(&path, &["response"]));
        let rows: Vec<_> = records
            .transpose()?
            .into_iter()
            .flatten()
            .map(|record| Value::Object(record.fields))
            .collect();
        let stated = |key: &str| summary[name][key].as_u64().map(|count| count as usize);
        let questions = stated("n").unwrap_or(rows.len());
        let correct = stated(right)
            .unwrap_or(rows.iter().filter(|row| row[right] == true).count())
            .min(questions);
        if questions == 0 {
            continue;
        }
        for (index, row) in rows.iter().enumerate() {
            let seq_id = replies.len();
            replies.push(Sequence {
                seq_id,
                question_id: seq_id,
                bank: scores.len(),
                loops: model.loops,
                ..reply(index, row, row[right] == true)
            });
        }
        seconds += summary[name]["seconds"].as_f64().unwrap_or(0.0);
        // The original's `truncated` is judged from the text, so it is kept only as a label.
        scores.push(Score {
            bank: name.into(),
            loops: model.loops,
            questions,
            correct,
            wrong: questions - correct,
            lacks_stops: true,
            accuracy: Some(Estimate::wilson(correct as f64 / questions as f64, questions)),
            asserts_shown: name == "mbpp",
            prompt_tokens: stated("prompt_tokens").unwrap_or(0),
            reply_tokens: stated("gen_tokens").unwrap_or(0),
            ..Score::default()
        });
    }
    if scores.is_empty() {
        return Ok(());
    }
    desk.write(
        REPLIES,
        replies.iter().map(|reply| format!("{}\n", json!(reply))).collect::<String>().as_bytes(),
    )?;
    let tokens = scores.iter().map(|score| (score.prompt_tokens + score.reply_tokens) as u64).sum();
    let tiers = Tier::ALL.map(|tier| tier.budget(&model, tokens, Store::F16)).into();
    evals::store(desk, &EvalSummary { scores, changes: Vec::new(), seconds, tiers })
}

fn reply(index: usize, row: &Value, is_right: bool) -> Sequence {
    let text = |key: &str| row[key].as_str().map(String::from);
    let verdict = match is_right {
        true => Verdict::Pass,
        false if row["had_code_block"] == false => Verdict::NoCode,
        false => Verdict::Fail,
    };
    let question = Question {
        id: row["task_id"].as_u64().unwrap_or(index as u64).to_string(),
        question: text("question").or(text("prompt")).unwrap_or_default(),
        task: row["gold"].as_f64().map(|gold| Task::Math { gold: gold.to_string() }),
        labels: row
            .get("truncated")
            .map(|flag| ("truncated".into(), flag.clone()))
            .into_iter()
            .collect(),
    };
    let grade = Grade {
        verdict,
        answer: row["pred"].as_f64(),
        error: text("error").filter(|error| !error.is_empty()),
    };
    Sequence {
        question,
        text: text("response").unwrap_or_default(),
        grade: Some(grade),
        ..Sequence::default()
    }
}
