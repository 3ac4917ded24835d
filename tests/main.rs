//! Tests of the `tensorfold` binary, as a user runs it.

mod binary;
mod chatting;
mod clients;
mod conversations;
mod drafters;
mod hub;
mod images;
mod installing;
mod on_disk;
mod ranks;
mod serve;
mod with_tower;
