//! The program as users run it, on models of one small block.

mod any_model;
mod arithmetic;
mod distilling;
mod endings;
mod folders;
mod for_burn;
mod hub;
mod mixtures;
mod models;
mod prompts;
mod quantizing;
mod run;
mod sampling;
mod serving;
