use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use serde_json::{Value, json};

use crate::support::{Driver, GIT_PASSWORD, Server, git, git_routes, gzip, serve, tar_of};

const ALLOW_ONE: &str = "sources.allowed_networks = ['127.0.0.1']";

#[tokio::test]
async fn a_tarball_is_in_place_before_the_setup_and_the_command() {
    let server = Server::with_settings(Driver::Process, &format!("{ALLOW_ONE}\nsources.max_mb = 1"));
    let routes = Router::new()
        .route("/forge", get(gzip(&tar_of(&[("app-main/a", "1"), ("app-main/d/b", "2")]))))
        .route("/flat", get(tar_of(&[("a", "3"), ("d/b", "4")])))
        .route("/moved", get(Redirect::temporary("/forge")))
        .route("/page", get("<html>".repeat(200)))
        .route("/large", get(vec![0; 2 << 20]));
    let origin = serve("127.0.0.1", routes).await;
    let source = |path| json!({ "type": "tarball", "url": format!("{origin}/{path}?signature=s3cret") });
    let settings = json!({ "source": source("moved"), "setup": "cat a d/b >> built", "command": "cp built seen; exec APP 127.0.0.1:PORT" });
    let preview = server.create(settings).await;
    preview.act("restart").await;
    preview.get("/hello").await.ok();
    assert_eq!(preview.sh("cat seen").await, "12");
    let mut beside = source("flat");
    beside["destination"] = "vendor/x".into();
    preview.api("POST", "/source", beside).await.ok();
    preview.api("POST", "/source", server.upload(&[("added", "5")]).await).await.ok();
    assert_eq!(preview.sh("cat a vendor/x/a vendor/x/d/b added").await, "1345");

    for (path, status, reason) in
        [("missing", 400, "404"), ("page", 400, "not a whole tar"), ("large", 413, "larger than 1 MiB")]
    {
        let answer = server.api("POST", "", json!({ "source": source(path) })).await;
        answer.assert_error(status, reason);
        assert!(!answer.text().contains("s3cret") && !server.has_stored("s3cret"));
    }
    assert_eq!(server.belongings().await, [preview.id]);
}

#[tokio::test]
async fn a_private_address_is_never_connected_to_unless_it_is_listed() {
    let hits = Arc::new(AtomicU32::new(0));
    let counted = hits.clone();
    let private =
        serve("127.0.0.2", Router::new().fallback(async move || counted.fetch_add(1, Ordering::SeqCst).to_string()))
            .await;
    let listed = serve("127.0.0.1", Router::new().fallback(Redirect::temporary(&private))).await;
    let by_name = listed.replace("127.0.0.1", "localhost");
    for (settings, urls) in [("", vec![&private, &listed, &by_name]), (ALLOW_ONE, vec![&private, &listed])] {
        let server = Server::with_settings(Driver::Process, settings);
        for url in urls {
            let answer = server.api("POST", "", json!({ "source": { "type": "tarball", "url": url } })).await;
            answer.assert_error(400, "sources.allowed_networks");
        }
        let at_once =
            server.api("POST", "", json!({ "source": { "type": "git", "url": private }, "wait": false })).await;
        at_once.assert_error(400, "sources.allowed_networks");
    }
    assert_eq!(hits.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_source_that_makes_no_sense_is_refused_by_its_field() {
    let server = Server::start(Driver::Process);
    let url = "http://127.0.0.1:1/a";
    for (source, start) in [
        (json!({ "type": "git", "url": "http://me:s3cret@127.0.0.1/a" }), "source.url: must not hold credentials"),
        (json!({ "type": "git", "url": "file:///etc" }), "source.url: must be"),
        (json!({ "type": "git", "url": url, "password": "s3cret" }), "source.username: goes together"),
        (json!({ "type": "git", "url": url, "revision": "--upload-pack=x" }), "source.revision: "),
        (json!({ "type": "git", "url": url, "destination": "../x" }), "source.destination: "),
        (json!({ "type": "git", "url": url, "brunch": "a" }), "source.brunch: unknown field"),
        (json!({ "type": "tarball", "url": url, "depth": 1 }), "source.depth: does not go"),
        (json!({ "type": "git" }), "source.url: is required"),
        (json!({}), "source.type: "),
    ] {
        let answer = server.api("POST", "", json!({ "source": source })).await;
        answer.assert_error(400, start);
        assert!(!answer.text().contains("s3cret"));
    }
}

#[tokio::test]
#[ignore = "needs Docker and git; tests/real/run runs it"]
async fn a_repository_is_cloned_at_any_revision_and_its_credential_stays_outside() {
    let repository = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| String::from_utf8(git(repository.path(), arguments, &[])).unwrap().trim().to_owned();
    run(&["init", "-q", "-b", "main"]);
    let [first, second, _] = ["1", "2", "3"].map(|version| {
        std::fs::write(repository.path().join("version"), version).unwrap();
        run(&["add", "."]);
        run(&["commit", "-qm", version]);
        run(&["rev-parse", "HEAD"])
    });
    run(&["tag", "v1", &first]);
    run(&["update-ref", "refs/pull/12/head", &second]);
    let moved = get(Redirect::permanent("/app.git/info/refs?service=git-upload-pack"));
    let origin = serve("127.0.0.1", git_routes(repository.path()).route("/old/info/refs", moved))
        .await
        .replace("127.0.0.1", "localhost");
    let url = format!("{origin}/app.git");

    let server = Server::with_settings(Driver::Docker, ALLOW_ONE);
    let source = |url: &str, revision: Value| json!({ "type": "git", "url": url, "revision": revision, "depth": 1, "username": "me", "password": GIT_PASSWORD });
    let preview =
        server.create(json!({ "source": source(&format!("{origin}/old"), Value::Null), "image": "rig-user" })).await;
    assert_eq!(preview.sh("cat version; stat -c ' %U' version; wc -l < .git/shallow").await, "3 app\n1\n");
    for (revision, version) in
        [("v1", "1"), (&second, "2"), (&first[..8], "1"), ("refs/pull/12/head", "2"), ("main", "3")]
    {
        preview.api("PATCH", "", json!({ "source": source(&url, revision.into()) })).await.ok();
        assert_eq!(preview.sh("cat version").await, version, "{revision}");
    }
    preview
        .api("POST", "/source", source(&url, "nothing".into()))
        .await
        .assert_error(400, "couldn't find remote ref nothing");
    preview.api("POST", "/source", json!({ "type": "git", "url": url })).await.assert_error(400, "401");

    let project = json!({ "name": "app", "repo_url": url, "username": "me", "password": GIT_PASSWORD });
    let project = server.call("POST", "/v1/projects", project).await.json();
    let create = async |scopes: &[&str], body: Value| {
        let token =
            server.call("POST", "/v1/tokens", json!({ "scopes": scopes, "project_id": project["id"] })).await.json();
        server.call_as(token["token"].as_str().unwrap(), "POST", "/v1/sandboxes", body).await
    };
    create(&["write"], json!({})).await.assert_error(403, "git_repositories:read");
    create(&["write"], json!({ "source": { "type": "git", "url": url } }))
        .await
        .assert_error(403, "git_repositories:read");
    let seeded = create(&["write", "git_repositories:read"], json!({ "ports": [1] })).await;
    let seeded = server.preview(seeded.json());
    assert_eq!(seeded.sh("cat version").await, "3");
    assert_eq!(server.api("GET", "?q=APP.git", Value::Null).await.json()["pagination"]["count"], 2);

    for sandbox in [&preview, &seeded] {
        assert_eq!(sandbox.sh("grep -rli -e s3cret -e authorization . || echo none").await, "none\n");
        assert!(!sandbox.show().await.to_string().contains("s3cret"));
    }
    assert!(!server.has_stored(GIT_PASSWORD) && !project.to_string().contains("s3cret"));
    assert_eq!(std::fs::read_dir(server.state_file("scratch")).unwrap().count(), 0);
    seeded.api("PATCH", "", json!({ "source": server.upload(&[("plain", "")]).await })).await.ok();
    assert_eq!(seeded.sh("ls; ls .git/HEAD").await, "plain\n.git/HEAD\n");
    let elsewhere = json!({ "repo_url": format!("{origin}/other") });
    assert_eq!(
        server.call("PATCH", &format!("/v1/projects/{}", project["id"]), elsewhere).await.json()["has_credential"],
        false
    );
}
