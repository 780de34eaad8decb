//! What the server's live endpoints take and give.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    geometry::Geometry,
    positions::Positions,
    request::{Reading, Request, Stop},
    site::Site,
    study::{ChatSettings, Scale},
};

/// `GET /api/model`, which is null if the server has none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ServedModel {
    pub id: String,
    pub geometry: Geometry,
}

/// What `/api/generate` and `/api/arrays` take.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Generate {
    /// Gives the request its tokens and the model's stop tokens. Its taps then count positions
    /// from the prompt's last token, which is the first to predict the reply.
    pub prompt: Option<String>,
    pub chat: ChatSettings,
    pub steer: Vec<Steer>,
    /// Sites to read whole, such as `resid.12` or `resid.*`, and where.
    pub capture: Vec<String>,
    pub positions: Positions,
    pub request: Request,
}

/// A steering push. Its length is `alpha` times `scale`, or with none, times the vector's own.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Steer {
    pub vector: Vec<f32>,
    pub at: Site,
    #[serde(default = "one")]
    pub alpha: f32,
    pub scale: Option<Scale>,
    /// Removes the direction instead.
    #[serde(default)]
    pub project_out: bool,
    #[serde(default)]
    pub positions: Positions,
}

fn one() -> f32 {
    1.0
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Event {
    pub token: Option<u32>,
    /// What the token adds to the reply, once that is whole characters.
    pub text: String,
    pub readings: Vec<Reading>,
    /// The text of each token that is named here.
    pub vocabulary: BTreeMap<u32, String>,
    pub stop: Option<Stop>,
    pub error: Option<String>,
}

/// `GET` and `POST /api/playground/RUN`: a result that a user kept with a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Kept {
    /// The playground's part of the address, after the `#`.
    pub settings: String,
    pub plain: String,
    pub steered: String,
}
