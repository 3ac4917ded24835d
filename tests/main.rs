//! Tests of the `tensorfold` binary, as a user runs it.

mod binary;
mod clients;
mod conversations;
mod drafters;
mod hub;
mod on_disk;
mod ranks;
mod serve;
