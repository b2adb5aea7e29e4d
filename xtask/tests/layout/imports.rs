//! Which file of a crate uses which. A name counts for the file that defines it, past any `pub use`. Tests do not count.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{Item, UseTree, Visibility, visit::Visit};

/// A module's path below its crate.
pub type Name = Vec<String>;

/// One source file.
#[derive(Default)]
pub struct Module {
    /// What each name that it imports stands for.
    imports: BTreeMap<String, Name>,
    /// Every path that it spells out, but in a `pub use` or a macro.
    pub paths: BTreeSet<Name>,
    pub has_async: bool,
    children: Vec<String>,
}

pub struct Crate(pub BTreeMap<Name, Module>);

impl Crate {
    pub fn read(src: &Path) -> Self {
        Self::parse(|name| {
            let path = src.join(name.join("/"));
            let files = [path.with_extension("rs"), path.join("mod.rs"), path.join("lib.rs")];
            files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap()
        })
    }

    pub fn parse(source: impl Fn(&Name) -> String) -> Self {
        let (mut modules, mut unread) = (BTreeMap::new(), vec![Name::new()]);
        while let Some(name) = unread.pop() {
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(&source(&name)).unwrap());
            unread.extend(module.children.iter().map(|child| [&name[..], std::slice::from_ref(child)].concat()));
            modules.insert(name, module);
        }
        Self(modules)
    }

    /// The other modules that this one uses.
    pub fn uses(&self, name: &Name) -> BTreeSet<Name> {
        self.0[name].paths.iter().map(|path| self.resolve(name, path)).filter(|used| used != name).collect()
    }

    /// Each group of modules in which all reach each other.
    pub fn circles(&self) -> BTreeSet<Vec<String>> {
        let uses: BTreeMap<&Name, _> = self.0.keys().map(|name| (name, self.uses(name))).collect();
        let reach = |start: &Name| {
            let (mut seen, mut next) = (BTreeSet::new(), Vec::from_iter(&uses[start]));
            while let Some(name) = next.pop() {
                next.extend(seen.insert(name).then(|| &uses[name]).into_iter().flatten());
            }
            seen
        };
        let reached: BTreeMap<&Name, _> = self.0.keys().map(|name| (name, reach(name))).collect();
        let circle = |name: &Name| {
            let members: Vec<&Name> = reached[name].iter().copied().filter(|to| reached[to].contains(name)).collect();
            let edges = |from: &&Name| {
                let within = uses[from].iter().filter(|to| members.contains(to)).map(|to| to.join("::"));
                format!("{} uses {}", from.join("::"), Vec::from_iter(within).join(", "))
            };
            members.iter().map(edges).collect::<Vec<_>>()
        };
        self.0.keys().map(circle).filter(|circle| !circle.is_empty()).collect()
    }

    fn resolve(&self, from: &[String], path: &[String]) -> Name {
        let Some((first, rest)) = path.split_first() else { return from.to_vec() };
        let child = [from, &path[..1]].concat();
        match (first.as_str(), self.0[from].imports.get(first)) {
            ("crate", _) => self.resolve(&[], rest),
            ("self", _) => self.resolve(from, rest),
            ("super", _) => self.resolve(&from[..from.len() - 1], rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            (_, Some(import)) if import[0] != *first => self.resolve(from, &[import, rest].concat()),
            _ => from.to_vec(),
        }
    }
}

impl Module {
    fn import(&mut self, tree: &UseTree, mut path: Name, is_export: bool) {
        let (last, alias) = match tree {
            UseTree::Path(inner) => {
                path.push(inner.ident.to_string());
                return self.import(&inner.tree, path, is_export);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(tree, path.clone(), is_export));
            }
            UseTree::Name(name) => (name.ident.to_string(), None),
            UseTree::Rename(rename) => (rename.ident.to_string(), Some(rename.rename.to_string())),
            UseTree::Glob(_) => ("self".to_owned(), Some("*".to_owned())),
        };
        path.extend(Some(last).filter(|last| last != "self"));
        self.imports.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path.clone());
        self.paths.extend((!is_export).then_some(path));
    }
}

impl<'ast> Visit<'ast> for Module {
    fn visit_item(&mut self, item: &'ast Item) {
        let is_test =
            |attribute: &syn::Attribute| attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test");
        match item {
            Item::Mod(module) if module.content.is_some() || module.attrs.iter().any(is_test) => {}
            Item::Mod(module) => self.children.push(module.ident.to_string()),
            Item::Use(item) => self.import(&item.tree, Name::new(), !matches!(item.vis, Visibility::Inherited)),
            _ => syn::visit::visit_item(self, item),
        }
    }

    fn visit_visibility(&mut self, _: &'ast Visibility) {}

    fn visit_path(&mut self, path: &'ast syn::Path) {
        let name: Name = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        // A lone name may be a variable that is called like a module.
        if name.len() > 1 || (self.imports.contains_key(&name[0]) && name[0].starts_with(char::is_uppercase)) {
            self.paths.insert(name);
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_signature(&mut self, signature: &'ast syn::Signature) {
        self.has_async |= signature.asyncness.is_some();
        syn::visit::visit_signature(self, signature);
    }
}

#[test]
fn a_circle_is_found_through_an_export_which_is_none_itself() {
    let circles = |of_b: &str| {
        let source = |name: &Name| match name.join("::").as_str() {
            "" => "mod a; mod b; pub use self::{a::A, b::B};".to_owned(),
            "a" => "use super::B; pub struct A(B);".to_owned(),
            _ => of_b.to_owned(),
        };
        Vec::from_iter(Crate::parse(source).circles())
    };
    assert_eq!(circles("pub struct B(Box<crate::A>);"), [["a uses b", "b uses a"]]);
    assert!(circles("pub struct B; #[cfg(test)] mod tests { use crate::A; }").is_empty());
}
