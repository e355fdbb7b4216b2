use std::path::{Path, PathBuf};

use base64::prelude::*;
use custos_evidence::Digest;
use custos_evidence::merkle::{
    Tree, hidden_subtrees, inclusion_path, is_consistent, leaf_hash, root_from_leaves, root_from_path,
};
use custos_testkit::seeded;
use proptest::prelude::*;
use serde_json::Value;

/// The RFC's recursive definition, word for word.
fn reference_root(leaves: &[Vec<u8>]) -> Digest {
    match leaves {
        [] => Digest::of(&[]),
        [leaf] => Digest::of(&[&[0], leaf]),
        _ => {
            let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
            Digest::of(&[&[1], &reference_root(left).0, &reference_root(right).0])
        }
    }
}

fn leaves() -> impl Strategy<Value = Vec<Vec<u8>>> {
    prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 1..70)
}

fn hashes(leaves: &[Vec<u8>]) -> Vec<Digest> {
    leaves.iter().map(|leaf| leaf_hash(leaf)).collect()
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_leaves_and_the_subtrees_between_them_give_the_root_in_one_way_only(leaves in leaves(), choice: u128) {
        let (hashes, size, root) = (hashes(&leaves), leaves.len() as u64, Some(reference_root(&leaves)));
        let indexes = Vec::from_iter((0..size).filter(|index| choice >> index & 1 == 1 || *index == choice as u64 % size));
        let (shown, hidden) = (Vec::from_iter(indexes.iter().map(|at| (*at, hashes[*at as usize]))), hidden_subtrees(&hashes, &indexes));
        prop_assert_eq!(root_from_leaves(&shown, size, &hidden), root);
        prop_assert_eq!(root_from_leaves(&shown, size, &[&hidden[..], &hashes[..1]].concat()), None);
        prop_assert_eq!(root_from_leaves(&[], size, &[reference_root(&leaves)]), None);
        // A leaf that the root does not cover must not ride along.
        for stowaway in [shown[shown.len() - 1].0, size] {
            prop_assert_eq!(root_from_leaves(&[&shown[..], &[(stowaway, leaf_hash(b"x"))]].concat(), size, &hidden), None);
        }
    }

    #[test]
    fn the_root_matches_the_definition_at_every_size(leaves in leaves()) {
        let mut tree = Tree::default();
        for size in 0..leaves.len() {
            prop_assert_eq!(tree.root(), reference_root(&leaves[..size]));
            tree.push(leaf_hash(&leaves[size]));
        }
    }

    #[test]
    fn so_does_that_of_a_large_tree(size in 200..2100u32) {
        let leaves = Vec::from_iter((0..size).map(|number| number.to_be_bytes().to_vec()));
        prop_assert_eq!(hashes(&leaves).into_iter().collect::<Tree>().root(), reference_root(&leaves));
    }

    #[test]
    fn a_path_proves_its_own_leaf_only(leaves in leaves(), index: prop::sample::Index) {
        let (index, size, root) = (index.index(leaves.len()), leaves.len() as u64, Some(reference_root(&leaves)));
        let (leaf, path) = (leaf_hash(&leaves[index]), inclusion_path(&hashes(&leaves), index).unwrap());
        prop_assert_eq!(root_from_path(leaf, index as u64, size, &path), root);
        prop_assert_ne!(root_from_path(leaf_hash(&[0; 21]), index as u64, size, &path), root);
        prop_assert_eq!(root_from_path(leaf, index as u64, size, &[path, vec![leaf]].concat()), None);
    }

    #[test]
    fn moving_a_record_boundary_changes_the_root(text in prop::collection::vec(any::<u8>(), 2..40)) {
        let cut_at = |at: usize| hashes(&[text[..at].to_vec(), text[at..].to_vec()]).into_iter().collect::<Tree>().root();
        prop_assert_ne!(cut_at(0), cut_at(1));
    }
}

#[test]
#[ignore = "needs CUSTOS_PUBLIC_DATA; .ci/run runs it"]
fn public_rfc6962_inclusion_vectors() {
    check_vectors("inclusion", |vector| {
        let (index, size) = (vector["leafIdx"].as_u64()?, vector["treeSize"].as_u64()?);
        Some(root_from_path(digest(&vector["leafHash"])?, index, size, &proof(vector)?)? == digest(&vector["root"])?)
    });
}

#[test]
#[ignore = "needs CUSTOS_PUBLIC_DATA; .ci/run runs it"]
fn public_rfc6962_consistency_vectors() {
    check_vectors("consistency", |vector| {
        // A few vectors use a word as a root. Our roots are always 32 bytes, so a word stands for its hash.
        let root = |field: &str| digest(&vector[field]).unwrap_or_else(|| Digest::of(&[&bytes(&vector[field])]));
        let (old, new) = ((vector["size1"].as_u64()?, root("root1")), (vector["size2"].as_u64()?, root("root2")));
        Some(is_consistent(old, new, &proof(vector)?))
    });
}

fn check_vectors(kind: &str, accepts: impl Fn(&Value) -> Option<bool>) {
    let data = std::env::var_os("CUSTOS_PUBLIC_DATA").unwrap_or_else(|| panic!("set CUSTOS_PUBLIC_DATA"));
    let (mut accepted, mut refused) = (0, 0);
    for path in json_files(&Path::new(&data).join("rfc6962").join(kind)) {
        let vector: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let is_accepted = accepts(&vector).unwrap_or(false);
        assert_eq!(is_accepted, vector["wantErr"] != true, "{}", path.display());
        *(if is_accepted { &mut accepted } else { &mut refused }) += 1;
    }
    println!("{kind}: {accepted} accepted, {refused} refused");
    assert!(accepted >= 5 && refused >= 50, "too few vectors: {accepted} and {refused}");
}

fn json_files(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| json_files(&entry.unwrap().path())).collect();
    }
    path.extension().filter(|extension| *extension == "json").map(|_| path.to_owned()).into_iter().collect()
}

fn bytes(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).unwrap()
}

fn digest(value: &Value) -> Option<Digest> {
    bytes(value).try_into().ok().map(Digest)
}

fn proof(vector: &Value) -> Option<Vec<Digest>> {
    vector["proof"].as_array().into_iter().flatten().map(digest).collect()
}

proptest! {
    #![proptest_config(custos_testkit::seeded(200))]

    #[test]
    fn many_leaves_at_once_give_the_root_of_one_at_a_time(
        runs in prop::collection::vec((1..=64usize, prop::collection::vec(prop_oneof![20 => 0..300usize, 1 => 0..9000usize], 1..300)), 1..6),
        salt_key in any::<[u8; 32]>(),
    ) {
        use custos_evidence::body::{Run, Summarizer, push_length};
        let mut ways = Summarizer::each_way(&salt_key);
        let (name, mut portable) = ways.pop().unwrap();
        prop_assert_eq!(name, "portable");
        for (name_length, sizes) in runs {
            let (mut lengths, total) = (Vec::new(), sizes.iter().sum::<usize>());
            sizes.iter().for_each(|size| push_length(&mut lengths, *size));
            let data = Vec::from_iter((0..total).map(|at| salt_key[at % 32] ^ (at / 32) as u8));
            let source = custos_testkit::name(&"s".repeat(name_length));
            let run = Run { source, first_number: total as u64 + 1, time: custos_testkit::TIME, lengths: &lengths, data: &data };
            let expected = (portable.add(&run), portable.summary());
            for (name, way) in &mut ways {
                prop_assert_eq!(&(way.add(&run), way.summary()), &expected, "{}", name);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn each_way_that_this_cpu_has_is_tested_and_the_others_are_named() {
    use std::io::Write;
    let features = [("SHA-NI", is_x86_feature_detected!("sha")), ("AVX-512", is_x86_feature_detected!("avx512bw"))];
    let ways = custos_evidence::body::Summarizer::each_way(&[0; 32]);
    for (name, is_present) in features {
        assert_eq!(ways.iter().any(|(way, _)| *way == name), is_present, "{name}");
        if !is_present {
            // Not `eprintln!`, which the harness hides when a test passes.
            writeln!(std::io::stderr(), "warning: this CPU has no {name}, so that way of hashing is not tested")
                .unwrap();
        }
    }
}
