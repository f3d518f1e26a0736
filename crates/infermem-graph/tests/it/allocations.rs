use infermem_device::{CopyRange, Device, StreamMode};
use infermem_graph::{GraphBatchExecutor, HostGraphs, Launch, Update};

use crate::{Outcome, mix};

#[test]
fn a_step_on_an_inline_stream_allocates_nothing_from_the_first_on() -> Outcome {
    let device = Device::host();
    let stream = device.stream(StreamMode::Inline)?;
    let [x, spare, y] =
        ["x", "spare", "y"].map(|label| device.alloc_typed::<u32>(4, label).unwrap());
    let launches = vec![Launch::new(&mix()).read(&x).scalar(0u32).write(&y); 334];
    let mut executor = GraphBatchExecutor::new(HostGraphs::new(&stream), launches)?;

    let mut result = [0; 4];
    let counts = allocation_counter::measure(|| {
        for (step, input) in (1u32..).zip([&spare, &x, &spare]) {
            input.slice(1..).unwrap().upload(&stream, &[step; 2]).unwrap();
            stream.copy_ranges(input, input, &[CopyRange::new(4, 0, 4)]).unwrap();
            stream.memset(&y, 0).unwrap();
            let both = |launch| [Update::scalar(launch, 1, step), Update::buffer(launch, 0, input)];
            executor.execute((0..334).rev().flat_map(both)).unwrap();
            y.download(&stream, &mut result).unwrap();
        }
    });
    assert_eq!(counts.count_total, 0);
    assert_eq!(result[0], (0..334).fold(0, |y, _| crate::mixed(3, 3, y)));
    // The counter does see this thread's allocations.
    assert!(allocation_counter::measure(|| drop(y.to_vec(&stream))).count_total > 0);
    Ok(())
}

#[test]
fn replay_on_a_queued_stream_allocates_nothing_once_its_queues_have_grown() -> Outcome {
    let device = Device::host();
    let stream = device.stream(StreamMode::Queued)?;
    let launch =
        Launch::new(&mix()).read(&device.alloc(4, "x")?).scalar(0u32).write(&device.alloc(4, "y")?);
    let mut executor = GraphBatchExecutor::new(HostGraphs::new(&stream), vec![launch; 334])?;
    let mut count_with_steps_in_flight = |num_steps: u32| {
        let hold = stream.hold().unwrap();
        let counts = allocation_counter::measure(|| {
            for step in 0..num_steps {
                executor.execute((0..334).map(|launch| Update::scalar(launch, 1, step))).unwrap();
            }
        });
        drop(hold);
        stream.synchronize().unwrap();
        counts.count_total
    };
    count_with_steps_in_flight(3);
    assert_eq!(count_with_steps_in_flight(2), 0);
    Ok(())
}
