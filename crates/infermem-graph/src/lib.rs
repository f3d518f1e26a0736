//! Records kernel launches once and replays them as graphs.
