//! A real Keystone on loopback, with SQLite, and the real `openstack` client.
//!
//! Both come from PyPI, as wheels, into a virtual environment in the lab's cache. That needs `python3`, 3.11 or newer,
//! with its `venv` module; `LAB_PYTHON` can name another interpreter.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::{Process, Sandbox, free_port, output, programs};

const PACKAGES: [&str; 2] = ["keystone==30.0.0", "python-openstackclient==10.5.0"];
const ADMIN_PASSWORD: &str = "lab-admin";
/// How many credentials a user can have.
pub const USER_LIMIT: usize = 12;
/// After how many wrong passwords in a row a user is locked out, for half an hour.
pub const LOCKOUT_ATTEMPTS: usize = 5;

/// Keystone reads the command line, which rules out most servers' own commands. This one takes a request at a time, as
/// SQLite does, and lets the others queue.
const SERVE: &str = "import os
from wsgiref.simple_server import WSGIServer, make_server
from keystone.wsgi.api import application
WSGIServer.request_queue_size = 256
make_server('127.0.0.1', int(os.environ['PORT']), application).serve_forever()";

/// A running Keystone. It ends with this process.
pub struct Keystone {
    /// Where it listens, for plain HTTP.
    pub address: SocketAddr,
    programs: PathBuf,
    http: reqwest::Client,
    admin_token: String,
    _server: Process,
    sandbox: Sandbox,
}

/// A user with the role `member` in a project of its own. Both have the same name, in the default domain.
#[derive(Debug, Clone)]
pub struct User {
    /// Its name, and its project's.
    pub name: String,
    /// Its ID.
    pub id: String,
    /// Its project's ID.
    pub project_id: String,
    /// Its password, which is all digits, with a leading zero.
    pub password: String,
}

impl Keystone {
    /// The Keystone of this process, which starts on first use. Each scenario takes a user of its own.
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: OnceCell<Keystone> = OnceCell::const_new();
        SHARED.get_or_try_init(Self::start).await
    }

    async fn start() -> Result<Self> {
        let (programs, sandbox) = (install().await?, Sandbox::new()?);
        let (address, dir) = (SocketAddr::from((Ipv4Addr::LOCALHOST, free_port()?)), sandbox.dir().display());
        let config = sandbox.write(
            "keystone.conf",
            format!(
                "[database]\nconnection = sqlite:///{dir}/keystone.db\nsqlite_synchronous = false\n\
                 [fernet_tokens]\nkey_repository = {dir}/fernet\n[fernet_receipts]\nkey_repository = {dir}/fernet\n\
                 [cache]\nenabled = true\nbackend = dogpile.cache.memory\n\
                 [security_compliance]\nlockout_failure_attempts = {LOCKOUT_ATTEMPTS}\n\
                 [identity]\npassword_hash_rounds = 4\n[application_credential]\nuser_limit = {USER_LIMIT}\n"
            ),
        )?;
        let (user, group) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let steps = [
            "db_sync".to_owned(),
            format!("fernet_setup --keystone-user {user} --keystone-group {group}"),
            format!(
                "bootstrap --bootstrap-password {ADMIN_PASSWORD} --bootstrap-region-id RegionOne \
                 --bootstrap-public-url http://{address}/v3"
            ),
        ];
        for step in steps {
            let mut manage = sandbox.command(programs.join("keystone-manage"));
            manage.arg("--config-file").arg(&config).args(step.split(' '));
            output(manage, "").await?;
        }
        let mut serve = sandbox.command(programs.join("python"));
        serve.args(["-c", SERVE]).env("OS_KEYSTONE_CONFIG_FILES", &config).env("PORT", address.port().to_string());
        let server = sandbox.start("keystone", &mut serve)?;
        let http = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(120)).build()?;
        server
            .ready(async || Ok(_ = http.get(format!("http://{address}/v3")).send().await?.error_for_status()?))
            .await?;

        let domain = json!({"id": "default"});
        let password = json!({"user": {"name": "admin", "domain": domain, "password": ADMIN_PASSWORD}});
        let scope = json!({"project": {"name": "admin", "domain": domain}});
        let auth = json!({"auth": {"identity": {"methods": ["password"], "password": password}, "scope": scope}});
        let login =
            http.post(format!("http://{address}/v3/auth/tokens")).json(&auth).send().await?.error_for_status()?;
        let admin_token = login.headers().get("x-subject-token").context("no token")?.to_str()?.to_owned();
        Ok(Self { address, programs, http, admin_token, _server: server, sandbox })
    }

    /// Calls the API as the administrator. `path` follows `/v3/`.
    pub async fn admin(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let request = self.http.request(method.clone(), format!("http://{}/v3/{path}", self.address));
        let request = body.into_iter().fold(request, |request, body| request.json(body));
        let response = request.header("x-auth-token", &self.admin_token).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "{method} {path} answered {status}: {text}");
        Ok(if text.is_empty() { Value::Null } else { serde_json::from_str(&text)? })
    }

    /// Makes a user and its project.
    pub async fn create_user(&self) -> Result<User> {
        let (name, password) = (format!("user-{:08x}", fastrand::u32(..)), format!("0{:019}", fastrand::u64(..) / 2));
        let id = |created: &Value| created["id"].as_str().map(str::to_owned).context("no ID");
        let project = json!({"project": {"name": name, "domain_id": "default"}});
        let project_id = id(&self.admin(Method::POST, "projects", Some(&project)).await?["project"])?;
        let user = json!({"user": {"name": name, "domain_id": "default", "password": password}});
        let user = User {
            id: id(&self.admin(Method::POST, "users", Some(&user)).await?["user"])?,
            name,
            project_id,
            password,
        };
        self.grant(&user, "member").await?;
        Ok(user)
    }

    /// Gives a user a role in its project.
    pub async fn grant(&self, user: &User, role: &str) -> Result<()> {
        let roles = self.admin(Method::GET, &format!("roles?name={role}"), None).await?;
        let role = roles["roles"][0]["id"].as_str().context("there is no such role")?;
        let path = format!("projects/{}/users/{}/roles/{role}", user.project_id, user.id);
        self.admin(Method::PUT, &path, None).await.map(drop)
    }

    /// Changes these fields of a user, such as `password` or `options`.
    pub async fn update(&self, user: &User, fields: Value) -> Result<()> {
        self.admin(Method::PATCH, &format!("users/{}", user.id), Some(&json!({"user": fields}))).await.map(drop)
    }

    /// A user's application credentials.
    pub async fn credentials(&self, user: &User) -> Result<Vec<Value>> {
        let mut listed = self.admin(Method::GET, &format!("users/{}/application_credentials", user.id), None).await?;
        Ok(serde_json::from_value(listed["application_credentials"].take())?)
    }

    /// Deletes one of them.
    pub async fn revoke(&self, user: &User, id: &str) -> Result<()> {
        self.admin(Method::DELETE, &format!("users/{}/application_credentials/{id}", user.id), None).await.map(drop)
    }

    /// Whether an application credential logs in.
    pub async fn accepts(&self, id: &str, secret: &str) -> Result<bool> {
        let credential = json!({"id": id, "secret": secret});
        self.logs_in(json!({"methods": ["application_credential"], "application_credential": credential})).await
    }

    /// Whether a user logs in with this password. A wrong one counts towards the lockout.
    pub async fn accepts_password(&self, user: &User, password: &str) -> Result<bool> {
        self.logs_in(json!({"methods": ["password"], "password": {"user": {"id": user.id, "password": password}}}))
            .await
    }

    async fn logs_in(&self, identity: Value) -> Result<bool> {
        let request = self.http.post(format!("http://{}/v3/auth/tokens?nocatalog", self.address));
        match request.json(&json!({"auth": {"identity": identity}})).send().await?.status() {
            StatusCode::CREATED => Ok(true),
            StatusCode::UNAUTHORIZED | StatusCode::NOT_FOUND => Ok(false),
            other => bail!("a login was answered with {other}"),
        }
    }

    /// The `openstack` client, with none of the caller's own settings.
    pub fn client(&self) -> Command {
        let mut command = self.sandbox.command(self.programs.join("openstack"));
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"OS_")) {
            command.env_remove(name);
        }
        command.current_dir(self.sandbox.dir()).env("HOME", self.sandbox.dir());
        command.env_remove("XDG_CONFIG_HOME").env_remove("XDG_CACHE_HOME");
        command
    }
}

/// Installs the packages unless they are cached, and returns the folder of their programs.
pub async fn install() -> Result<PathBuf> {
    let cache = programs::cache_dir()?;
    fs::create_dir_all(&cache)?;
    let _guard = programs::exclusive(&cache.join("keystone.lock")).await?;
    // A virtual environment cannot be moved into place, so a file in it says that it is complete.
    let venv = cache.join(PACKAGES.join("_").replace("==", "-"));
    let (programs, complete) = (venv.join("bin"), venv.join("complete"));
    if !complete.exists() || !programs.join("python").exists() {
        eprintln!("Installing {} from PyPI", PACKAGES.join(" and "));
        let mut create = Command::new(env::var_os("LAB_PYTHON").unwrap_or_else(|| "python3".into()));
        create.args(["-m", "venv", "--clear"]).arg(&venv);
        output(create, "")
            .await
            .context("Keystone needs python3, 3.11 or newer, with venv; LAB_PYTHON can name one")?;
        let mut pip = Command::new(programs.join("pip"));
        pip.args(["install", "--quiet", "--disable-pip-version-check", "--only-binary=:all:"]).args(PACKAGES);
        output(pip, "").await.context("cannot install Keystone, which needs Python 3.11 or newer; see LAB_PYTHON")?;
        fs::write(complete, "")?;
    }
    Ok(programs)
}
