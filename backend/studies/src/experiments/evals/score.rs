//! Counts and accuracies of a set of replies.

use std::collections::HashSet;

use shared::{
    results::evals::{EditEffect, Score, Sequence, Standing, Task},
    stats::{Estimate, GroupedMean},
};

/// Points on the curve of accuracy against the token cap.
const BUDGETS: usize = 16;
const LENGTH: &str = "tokens per reply";

/// All that a score needs of a reply. There may be far more replies than memory would hold.
pub struct Mark {
    pub bank: usize,
    pub question_id: usize,
    pub prompt_tokens: usize,
    pub tokens: usize,
    sample: usize,
    edit: Option<String>,
    standing: Standing,
    is_graded: bool,
    is_code: bool,
}

impl From<Sequence> for Mark {
    fn from(reply: Sequence) -> Self {
        Self {
            bank: reply.bank,
            question_id: reply.question_id,
            prompt_tokens: reply.prompt_ids.len(),
            tokens: reply.ids.len(),
            sample: reply.sample,
            standing: reply.standing(),
            is_graded: reply.grade.is_some(),
            is_code: matches!(reply.question.task, Some(Task::Code { .. })),
            edit: reply.edit,
        }
    }
}

/// The replies are one bank's at one loop count, and none is longer than `cap`.
pub fn score(bank: &str, loops: usize, cap: usize, replies: &[&Mark]) -> Score {
    let count = |standing| replies.iter().filter(|reply| reply.standing == standing).count();
    let questions_of = |keep: fn(&Mark) -> bool| {
        HashSet::<_>::from_iter(replies.iter().filter(|r| keep(r)).map(|r| r.question_id)).len()
    };
    let [correct, wrong, cut_off, ungraded] =
        [Standing::Correct, Standing::Wrong, Standing::CutOff, Standing::Ungraded].map(count);
    // With no grade at all, the replies that were cut off must not pass for a score of zero.
    let has_score =
        replies.iter().any(|reply| reply.is_graded) && (correct + wrong > 0 || ungraded == 0);
    let trials = questions_of(|reply| reply.standing != Standing::Ungraded);
    let within = |budget: usize| {
        let right = replies
            .iter()
            .filter(|reply| reply.standing == Standing::Correct && reply.tokens <= budget);
        has_score.then(|| {
            Estimate::wilson(right.count() as f64 / (replies.len() - ungraded) as f64, trials)
        })
    };
    let mut budgets: Vec<_> = (1..=BUDGETS).map(|step| (cap * step).div_ceil(BUDGETS)).collect();
    budgets.dedup();
    Score {
        bank: bank.into(),
        loops,
        questions: questions_of(|_| true),
        correct,
        wrong,
        cut_off,
        lacks_stops: false,
        ungraded,
        accuracy: within(cap),
        by_budget: budgets
            .into_iter()
            .filter_map(|budget| Some((budget, within(budget)?)))
            .collect(),
        asserts_shown: replies.iter().any(|reply| reply.is_code),
        prompt_tokens: replies.iter().map(|reply| reply.prompt_tokens).sum(),
        reply_tokens: replies.iter().map(|reply| reply.tokens).sum(),
    }
}

/// What an edit changes in one bank, beside its random directions. A round is every reply under
/// one condition, and the first is unedited.
pub fn changes(
    (index, bank): (usize, &str),
    edit: &str,
    rounds: &[&[Mark]],
    seed: u64,
) -> Vec<EditEffect> {
    type Measure = fn(&Mark) -> Option<f64>;
    let measures: [(&str, Measure); 3] = [
        ("accuracy", |r| {
            (r.is_graded && r.standing != Standing::Ungraded)
                .then(|| (r.standing == Standing::Correct).into())
        }),
        (LENGTH, |r| Some(r.tokens as f64)),
        ("share cut off", |r| Some((r.standing == Standing::CutOff).into())),
    ];
    let effect = |(name, measure): (&str, Measure)| {
        let paired = |round: &&[Mark]| {
            let mut mean = GroupedMean::default();
            for (edited, plain) in
                round.iter().zip(rounds[0]).filter(|(reply, _)| reply.bank == index)
            {
                measure(edited)
                    .zip(measure(plain))
                    .into_iter()
                    .for_each(|(a, b)| mean.add(edited.question_id, a - b));
            }
            mean
        };
        // The user's direction comes before its controls.
        let mut means =
            rounds.iter().filter(|round| round[0].edit.as_deref() == Some(edit)).map(paired);
        let mut change = means.next()?.estimate(seed)?;
        // Resampling finds no spread where nothing changed, yet a few questions prove little.
        if change.interval == Some([change.value; 2]) {
            let questions =
                rounds[0].iter().filter(|reply| reply.bank == index && reply.sample == 0).count();
            let unseen = Estimate::wilson(0.0, questions).interval.filter(|_| name != LENGTH);
            change.interval = unseen
                .map(|[_, share]| [-share, share].map(|by| (change.value + by).clamp(-1.0, 1.0)));
        }
        let random = Estimate::band(means.filter_map(|mean| mean.value()).collect());
        Some(EditEffect {
            edit: edit.into(),
            bank: bank.into(),
            measure: name.into(),
            change,
            random,
        })
    };
    measures.into_iter().filter_map(effect).collect()
}
