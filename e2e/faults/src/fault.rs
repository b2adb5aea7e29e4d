//! What can go wrong, and where in a run.

use std::fmt;

use clap::ValueEnum;
use handover_common::hash::sha256_hex;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    /// The controller is killed, and the write is not made.
    KillBefore,
    /// The write is made, and the controller is killed before it hears so.
    KillAfter,
    /// The write is made, and the connection breaks.
    LostReply,
    /// The write is answered with 409.
    #[value(name = "write-409")]
    Write409,
    /// The write is answered with 429.
    #[value(name = "write-429")]
    Write429,
    /// The write is answered with 500.
    #[value(name = "write-500")]
    Write500,
    /// The apiserver refuses this kind of write with 403, for half a minute.
    RefusedWrites,
    /// From the write on, the apiserver answers all but the Lease's requests with 429 and a long Retry-After.
    Throttled,
    /// Admission undoes the patch: it is answered with 200, and the object is as it was.
    UndoneWrite,
    /// The write is neither made nor answered.
    HungWrite,
    /// From the write on, each watch is silent for some seconds of its own.
    DelayedWatch,
    /// At the write, each watch goes back to its past, and stays there for some seconds.
    RewoundWatch,
    /// From the write on, each watch loses its events, and then ends with 410 Gone.
    #[value(name = "watch-410")]
    Watch410,
    /// While the write is on its way, objects are deleted and created again under their names.
    Recreated,
    /// While the write is on its way, the apiserver is killed and started again.
    ApiserverRestart,
    /// The leader freezes at the write, and wakes when its successor has finished the scenario.
    FrozenLeader,
    /// The read is answered with 429.
    #[value(name = "read-429")]
    Read429,
    /// The read is answered with 500.
    #[value(name = "read-500")]
    Read500,
    /// The apiserver refuses this kind of read with 403, for half a minute.
    RefusedReads,
    /// The list, or other reply, breaks off half way.
    BrokenRead,
    /// The read is never answered.
    HungRead,
}

impl Kind {
    pub fn strikes_reads(self) -> bool {
        matches!(self, Self::Read429 | Self::Read500 | Self::RefusedReads | Self::BrokenRead | Self::HungRead)
    }

    pub fn lasts(self) -> bool {
        matches!(self, Self::RefusedWrites | Self::RefusedReads)
    }

    pub fn strikes_watches(self) -> bool {
        matches!(self, Self::DelayedWatch | Self::RewoundWatch | Self::Watch410)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| out.pad(value.get_name()))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Place {
    /// The write of this number, from 1, or the first after it at which the fault can strike.
    Write(usize),
    /// The reads that have this label.
    Read(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    pub place: Place,
    pub seed: u64,
}

impl Fault {
    /// A number that depends only on the fault, its seed and the question.
    pub fn draw(&self, question: &str) -> usize {
        draw(self.seed, &format!("{} {:?} {question}", self.kind, self.place))
    }
}

/// The same on every machine, and whatever else was drawn before.
pub fn draw(seed: u64, question: &str) -> usize {
    usize::from_str_radix(&sha256_hex(format!("{seed} {question}"))[..7], 16).unwrap_or_default()
}

/// As the flags that select it.
impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Write(number) => write!(out, "--fault {} --writes {number} --seed {}", self.kind, self.seed),
            Place::Read(label) => write!(out, "--fault {} --read {label}", self.kind),
        }
    }
}
