//! Graders for maths and code. Only what follows a reply's reasoning counts.

mod code;
mod math;
pub mod number;
mod python;
mod sandbox;

use std::sync::LazyLock;

use regex::Regex;
use shared::results::evals::{Grade, Task, Verdict, split_reasoning};

pub use python::Python;

use crate::{Error, Result};

static END_OF_TURN: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"<\|(?:im_end|endoftext|eot_id|end_of_text)\|>|</s>\s*$"));

pub(crate) fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// `python` is needed for code alone.
pub fn grade(response: &str, task: &Task, python: Option<&Python>) -> Result<Grade> {
    let reply = END_OF_TURN.split(split_reasoning(response).1).next().unwrap_or_default();
    match (task, python) {
        (Task::Math { gold }, _) => {
            let (gold, answer) = (number::gold(gold).map_err(Error::Invalid)?, math::answer(reply));
            let is_right = answer.is_some_and(|answer| (answer - gold).abs() <= 1e-6);
            Ok(Grade {
                verdict: if is_right { Verdict::Pass } else { Verdict::Fail },
                answer,
                error: None,
            })
        }
        (Task::Code { test_imports, test_list }, Some(python)) => match code::solution(reply) {
            Some(solution) => python.run(test_imports, &solution, test_list),
            None => Ok(Grade { verdict: Verdict::NoCode, answer: None, error: None }),
        },
        (Task::Code { .. }, None) => Err(Error::Invalid("grading code needs Python".into())),
    }
}
