//! The live model: one thread owns the engine, and all requests share its batches.

use std::{
    cell::RefCell,
    collections::HashMap,
    sync::{Arc, mpsc},
    thread,
};

use axum::{
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
};
use engine::{Checkpoint, Engine, Limits, Update};
use futures_util::{Stream, stream};
use shared::{
    api::{ServedModel, Steer},
    geometry::Geometry,
    request::{Edit, Request},
    study::ModelSettings,
};
use studies::{positions, push::Push};
use tokio::sync::{
    OwnedSemaphorePermit, Semaphore,
    mpsc::{UnboundedSender, unbounded_channel},
};

use super::Refusal;

/// Sequences that may be running, waiting or being sent at once.
pub const PLACES: usize = 512;
/// A sequence takes another place for each such share of the memory that it holds.
const PLACE_BYTES: usize = 4 << 20;

pub struct Live {
    pub model: ServedModel,
    pub checkpoint: Checkpoint,
    pub limits: Limits,
    settings: ModelSettings,
    places: Arc<Semaphore>,
    jobs: mpsc::Sender<(Request, Listener)>,
}

struct Listener {
    updates: UnboundedSender<engine::Result<Update>>,
    /// Its places are free once both the engine and the client have let go.
    _places: Arc<OwnedSemaphorePermit>,
}

impl Live {
    pub fn start(settings: ModelSettings, checkpoint: Checkpoint, mut engine: Engine) -> Self {
        let model = ServedModel { id: settings.id.clone(), geometry: engine.geometry.clone() };
        let (limits, places) = (engine.limits(), Arc::new(Semaphore::new(PLACES)));
        let (jobs, queue) = mpsc::channel();
        thread::spawn(move || queue.iter().for_each(|first| work(&mut engine, first, &queue)));
        Self { model, checkpoint, limits, settings, places, jobs }
    }

    /// The geometry that a request runs with. Its loop settings are judged as the command line's are.
    pub fn geometry(&self, request: &Request) -> Result<Geometry, Refusal> {
        let geometry = engine::validate(&self.model.geometry, request)?;
        let &Request { loops, replay_step, .. } = request;
        self.checkpoint.geometry(&ModelSettings { loops, replay_step, ..self.settings.clone() })?;
        Ok(geometry)
    }

    /// The edits that some pushes make in a request.
    pub fn edits(&self, pushes: &[Steer], request: &Request) -> Result<Vec<Edit>, Refusal> {
        let (model, prompt) = (self.geometry(request)?, &request.tokens);
        let length = request.most_positions().min(model.context);
        let edit = |steer: &Steer| {
            let push = Push::new(
                steer.vector.clone(),
                steer.at,
                steer.alpha,
                steer.scale,
                steer.project_out,
                &model,
            )?;
            let spans = positions::to_edit(
                &steer.positions,
                prompt,
                prompt.len(),
                &self.checkpoint.tokenizer,
            )?;
            positions::require_any(&spans, length, &steer.positions, "0")?;
            Ok(push.edit(spans))
        };
        pushes.iter().map(edit).collect()
    }

    /// Refuses a request that the engine could not run.
    pub fn places_for(&self, request: &Request) -> Result<usize, Refusal> {
        Ok(1 + self.limits.check(request)? / PLACE_BYTES)
    }

    /// Does what may take long, such as tokenising, where it holds up no other client.
    pub async fn aside<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let live = self.clone();
        tokio::task::spawn_blocking(move || work(&live)).await.map_err(Refusal::internal)?
    }

    /// Queues all of some requests or none. Dropping a request's updates cancels it.
    pub fn submit(
        &self,
        requests: Vec<Request>,
    ) -> Result<Vec<impl Stream<Item = Result<Update, Refusal>> + Unpin + use<>>, Refusal> {
        let places = requests
            .iter()
            .map(|request| self.places_for(request))
            .collect::<Result<Vec<_>, _>>()?;
        let needed = places.iter().sum();
        require_room(needed)?;
        let full = |_| {
            Refusal::new(
                StatusCode::TOO_MANY_REQUESTS,
                format!("the queue of {PLACES} sequences is full: try again"),
            )
        };
        let mut taken = self.places.clone().try_acquire_many_owned(needed as u32).map_err(full)?;

        let start = |(request, places)| {
            let (_places, (updates, mut receiver)) =
                (Arc::new(taken.split(places).expect("all were taken")), unbounded_channel());
            let stopped = |_| Refusal::internal("the engine has stopped");
            self.jobs
                .send((request, Listener { updates, _places: _places.clone() }))
                .map_err(stopped)?;
            Ok(stream::poll_fn(move |context| {
                let _held = &_places;
                receiver.poll_recv(context).map(|next| Some(next?.map_err(Refusal::from)))
            }))
        };
        requests.into_iter().zip(places).map(start).collect()
    }
}

/// Refuses what even an empty queue could not take.
pub fn require_room(places: usize) -> Result<(), Refusal> {
    let most = (PLACES * PLACE_BYTES) >> 30;
    let message = format!(
        "a request may have at most {PLACES} sequences, and {most} GiB of readings and vectors"
    );
    if places > PLACES { Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)) } else { Ok(()) }
}

/// Runs a request and all that arrive meanwhile. One whose listener has gone is dropped.
fn work(
    engine: &mut Engine,
    first: (Request, Listener),
    queue: &mpsc::Receiver<(Request, Listener)>,
) {
    let (listeners, mut first, mut ids) = (RefCell::new(HashMap::new()), Some(first), 0..);
    let requests = std::iter::from_fn(|| {
        let (request, listener) = first.take().or_else(|| queue.try_recv().ok())?;
        listeners.borrow_mut().insert(ids.next()?, listener);
        Some(request)
    });
    let is_abandoned = |id: usize| {
        let is_gone = listeners
            .borrow()
            .get(&id)
            .is_none_or(|listener: &Listener| listener.updates.is_closed());
        is_gone.then(|| listeners.borrow_mut().remove(&id)).is_some()
    };
    let ended = engine.stream_unless(requests, is_abandoned, |id, update| {
        let goes_on = update.as_ref().is_ok_and(|update| !update.is_last);
        let mut listeners = listeners.borrow_mut();
        if !(listeners.get(&id).is_some_and(|listener| listener.updates.send(update).is_ok())
            && goes_on)
        {
            listeners.remove(&id);
        }
        Ok::<_, engine::Error>(())
    });
    // Only a fault of the device ends them all.
    if let Err(error) = ended {
        for listener in listeners.into_inner().into_values() {
            let _ = listener.updates.send(Err(engine::Error::Device(error.to_string())));
        }
    }
}

/// The model of a server that has one.
pub struct Model(pub Arc<Live>);

impl FromRequestParts<Option<Arc<Live>>> for Model {
    type Rejection = Refusal;

    async fn from_request_parts(_: &mut Parts, live: &Option<Arc<Live>>) -> Result<Self, Refusal> {
        live.clone().map(Self).ok_or(Refusal::new(
            StatusCode::NOT_FOUND,
            "this server has no model: start it with --model",
        ))
    }
}
