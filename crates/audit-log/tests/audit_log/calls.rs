use custos_audit_log::calls::name;

#[test]
fn a_call_has_one_name_on_each_architecture() {
    let connects = [("c000003e", 42), ("40000003", 362), ("40000003", 102), ("c00000b7", 203)];
    assert_eq!(connects.map(|(arch, number)| name(arch, number, Some(3))), [Some("connect"); 4]);
    assert_eq!([name("c000003e", 9999, None), name("80000016", 1, None)], [None; 2]);
}
