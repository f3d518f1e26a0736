use infermem_device::{Access, Device, Error, ViewPlan};

#[test]
fn a_refused_list_leaves_the_plan_as_it_was() {
    let (x, mut plan) = (Device::host().alloc(8, "x").unwrap(), ViewPlan::new());
    let aliased = plan.push([(&x, Access::Read), (&x, Access::Write)]);
    assert!(matches!(aliased, Err(Error::Aliased { first: 0, second: 1, .. })));
    let too_many = plan.push([(&x, Access::Read); 65]);
    assert!(matches!(too_many, Err(Error::TooManyViews { count: 65, max: 64, .. })));
    assert!(plan.is_empty() && x.is_unique());
}

#[test]
fn an_allocation_that_any_list_writes_is_exclusive_for_the_whole_run() {
    let (device, mut plan) = (Device::host(), ViewPlan::new());
    let [read, written] = [(); 2].map(|()| device.alloc(8, "x").unwrap());
    plan.push([(&read, Access::Read), (&written, Access::Read)]).unwrap();
    plan.push([(&written.slice(4..).unwrap(), Access::Write)]).unwrap();

    let mut could_read = Vec::new();
    let try_reads = |_, _: &infermem_device::Views<'_>| {
        could_read.push([&read, &written].map(|buffer| buffer.map(|_: &[u8]| ()).is_ok()));
        Err(())
    };
    assert_eq!(plan.for_each(try_reads).unwrap(), Err(()));
    assert_eq!(could_read, [[true, false]]);

    assert!(written.map_mut(|_: &mut [u8]| ()).is_ok() && !written.is_unique());
    plan.clear();
    assert!(written.is_unique());
}
