//! What is particular to Docker. The images come from `rig/images.sh`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::{Driver, Preview, Server, docker, docker_host, eventually, serve_registry, try_docker};

fn on_network(name: &str) -> Server {
    Server::with_settings(Driver::Docker, &format!("backends.docker.network = '{name}'"))
}

async fn own_entrypoint<'a>(server: &'a Server, image: &str) -> Preview<'a> {
    server.create(json!({ "image": image, "command": null, "ports": null })).await
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_container_is_locked_down() {
    let server = Server::start(Driver::Docker);
    let limits = json!({ "command": "APP 0.0.0.0:PORT", "memory_limit_mb": 64, "cpu_limit": 0.5 });
    let (preview, neighbour) = (server.create(limits).await, server.create(json!({})).await);
    let status = preview.get("/file?path=/proc/self/status").await;
    assert!(
        status.ok().contains("NoNewPrivs:\t1") && status.ok().contains("CapBnd:\t00000000000005fb"),
        "{}",
        status.ok()
    );

    let inspected: Value = serde_json::from_str(&docker(&["inspect", &preview.container()]).await).unwrap();
    let host = &inspected[0]["HostConfig"];
    assert_eq!([&host["PidsLimit"], &host["Memory"], &host["CpuQuota"]], [512, 64 << 20, 50_000]);
    assert_eq!(docker(&["port", &preview.container()]).await, "");

    let url = format!(
        "http://{}:{}/hello",
        inspected[0]["NetworkSettings"]["Networks"].as_object().unwrap().values().next().unwrap()["IPAddress"]
            .as_str()
            .unwrap(),
        preview.port
    );
    let fetch_from =
        async |from: &Preview<'_>| try_docker(&["exec", &from.container(), "timeout", "2", "wget", "-qO-", &url]).await;
    assert_eq!(fetch_from(&preview).await.as_deref(), Ok("hello"));
    assert!(fetch_from(&neighbour).await.is_err());
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_network_on_which_containers_can_meet_is_refused() {
    docker(&["network", "create", "open-bridge"]).await;
    let server = on_network("open-bridge");
    server.api("POST", "", json!({})).await.assert_error(400, "lets containers reach each other");
    assert_eq!(server.belongings().await, [""; 0]);
    docker(&["network", "rm", "open-bridge"]).await;
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn an_entrypoint_that_chowns_and_drops_to_a_user_runs_as_it_is() {
    let server = Server::start(Driver::Docker);
    let preview = own_entrypoint(&server, "rig-entrypoint").await;
    assert_eq!((preview.port, preview.created["routes"].as_array().unwrap().len()), (8080, 1));
    assert!(preview.get("/file?path=/proc/self/status").await.ok().contains("Uid:\t1000\t1000"));
    assert_eq!(preview.get("/env/FROM_IMAGE").await.ok(), "yes");
    preview.get("/record/written").await.ok();
    preview.sleep("stopped").await;
    assert_eq!(preview.get("/file?path=/srv/record.log").await.ok(), "written\n");
    assert_eq!(preview.show().await["app"]["open_ports"], json!([8080]));
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_command_runs_as_the_images_user_in_a_workspace_of_its_own() {
    let server = Server::start(Driver::Docker);
    let preview = server.create(json!({ "image": "rig-user" })).await;
    let status = preview.get("/file?path=/proc/self/status").await;
    assert!(status.ok().contains("Uid:\t1000\t1000") && status.ok().contains("Groups:\t44 1000"), "{}", status.ok());
    assert!(status.ok().contains("CapEff:\t0000000000000000"));
    assert_eq!(preview.get("/env/HOME").await.ok(), "/home/app");
    preview.get("/record/mine").await.ok();
    assert_eq!(preview.get("/file?path=/workspace/record.log").await.ok(), "mine\n");
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn an_image_needs_no_shell_and_no_c_library() {
    let server = Server::start(Driver::Docker);
    assert_eq!(own_entrypoint(&server, "rig-bare").await.get("/").await.ok(), "bare\n");
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn the_state_follows_what_is_done_by_hand() {
    let server = Server::start(Driver::Docker);
    let preview = server.create(json!({})).await;
    let name = preview.container();
    preview.get("/record/kept").await.ok();
    for (frozen, by_hand, state) in [
        (false, &["pause"][..], "sleeping frozen"),
        (false, &["stop"], "sleeping stopped"),
        (true, &["stop"], "sleeping stopped"),
        (true, &["rm", "--force"], "sleeping stopped"),
    ] {
        if frozen {
            preview.sleep("frozen").await;
        }
        docker(&[by_hand, &[&name]].concat()).await;
        preview.reaches(state).await;
        assert_eq!(preview.get("/file?path=record.log").await.ok(), "kept\n", "{by_hand:?}");
    }
    docker(&["restart", &name]).await;
    assert_eq!(preview.get("/hello").await.ok(), "hello");

    preview.act("stop").await;
    docker(&["start", &name]).await;
    eventually("a parked sandbox is stopped again", async || {
        docker(&["inspect", "-f", "{{.State.Running}}", &name]).await == "false"
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_stopped_workspace_survives_a_prune_unless_its_files_went_too() {
    let server = on_network("pruned");
    let import = async || {
        let container = docker(&["create", "rig-app", "sh"]).await;
        docker(&["commit", &container, "pruned-image"]).await;
        docker(&["rm", &container]).await;
    };
    import().await;
    let preview = server.create(json!({ "image": "pruned-image" })).await;
    let name = preview.container();
    preview.get("/record/kept").await.ok();
    docker(&["exec", &name, "cp", "/workspace/record.log", "/root/"]).await;

    preview.sleep("stopped").await;
    docker(&["network", "rm", "pruned"]).await;
    assert_eq!(preview.get("/file?path=/root/record.log").await.ok(), "kept\n");
    assert!(preview.get("/file?path=/proc/net/dev").await.ok().contains("eth0"));

    preview.sleep("stopped").await;
    docker(&["rm", &name]).await;
    docker(&["rmi", "pruned-image"]).await;
    import().await;
    assert_eq!(preview.get("/file?path=record.log").await.ok(), "kept\n");

    preview.sleep("stopped").await;
    docker(&["rm", &name]).await;
    docker(&["volume", "rm", &name]).await;
    preview.get("/").await.assert_error(502, "could not start");
    assert!(server.log().contains("volume were removed"));
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_missing_image_is_pulled_with_the_operators_credentials() {
    let server = Server::start(Driver::Docker);
    let auth = BASE64_STANDARD.encode("operator:registry-secret");
    let address = serve_registry(&auth).await;
    let image = format!("{address}/team/app");
    server.api("POST", "", json!({ "image": image })).await.assert_error(400, "credentials");

    std::fs::write(
        server.folder.path().join("config.json"),
        json!({ "auths": { &address: { "auth": auth } } }).to_string(),
    )
    .unwrap();
    server
        .api("POST", "", json!({ "image": format!("{address}/team/app:missing") }))
        .await
        .assert_error(400, "image: ");
    assert_eq!(server.belongings().await, [""; 0]);
    assert_eq!(own_entrypoint(&server, &image).await.get("/").await.ok(), "bare\n");
    assert!(server.log().contains("pulling") && !server.log().contains("registry-secret"));
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn no_delay_ends_a_process_that_was_started_by_hand() {
    let server =
        Server::with_settings(Driver::Docker, "lifecycle.page_out_after_secs = 1\nlifecycle.stop_after_secs = 1");
    let mut kept = Vec::new();
    for by_hand in ["exec sleep 1000", "sleep 1000 &"] {
        let preview = server.create(json!({})).await;
        docker(&["exec", "--detach", &preview.container(), "sh", "-c", by_hand]).await;
        eventually("it runs", async || docker(&["top", &preview.container()]).await.contains("  sleep 1000")).await;
        preview.act("sleep").await;
        kept.push(preview);
    }
    let with_own_daemon = server.create(json!({ "command": "APP 127.0.0.1:PORT &" })).await;
    with_own_daemon.get("/hello").await.ok();
    with_own_daemon.act("sleep").await;
    with_own_daemon.reaches("sleeping stopped").await;
    for preview in kept {
        assert_eq!(preview.state().await, "sleeping paged_out");
    }
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_shortage_of_memory_pages_out_where_it_can_and_stops_where_it_cannot() {
    for (driver, state) in [(Driver::Docker, "sleeping paged_out"), (Driver::UnprivilegedDocker, "sleeping stopped")] {
        let server = Server::with_settings(driver, "lifecycle.min_free_memory_percent = 100");
        let (first, second) = (server.create(json!({})).await, server.create(json!({})).await);
        for preview in [&first, &second] {
            preview.act("sleep").await;
            preview.reaches(state).await;
        }
        assert_eq!(first.state().await, state);
    }
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_page_out_that_is_cut_short_counts_as_a_freeze() {
    let server = Server::start(Driver::Docker);
    let preview = server.create(json!({})).await;
    let checksum = preview.get("/hold/700").await.ok().to_owned();
    preview.act("park").await;
    let resume = async {
        eventually("the page-out has begun", async || preview.app_memory("VmSwap") > 0).await;
        preview.act("resume").await
    };
    assert_eq!(tokio::join!(preview.sleep("paged_out"), resume), ("parked frozen".into(), "running".into()));
    assert_eq!(preview.get("/hold/700").await.ok(), checksum);
}

#[test]
#[ignore = "needs Docker; tests/real/run runs it"]
fn doctor_finds_the_fast_paths() {
    let mut doctor = crate::support::wakegate(crate::support::WAKEGATE);
    let said =
        String::from_utf8(doctor.arg("doctor").env("DOCKER_HOST", docker_host()).output().unwrap().stdout).unwrap();
    assert!(said.contains("through the cgroup freezer") && said.contains("straight into each container"), "{said}");
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_cached_private_image_goes_only_to_an_account_that_can_pull_it() {
    let server = Server::with_settings(Driver::Docker, "backends.docker.shared_images = ['rig-user']");
    let auth = BASE64_STANDARD.encode("team:registry-secret");
    let address = serve_registry(&auth).await;
    let operators = json!({ "auths": { &address: { "auth": auth } } });
    std::fs::write(server.folder.path().join("config.json"), operators.to_string()).unwrap();
    let image = format!("{address}/team/app");
    own_entrypoint(&server, &image).await;

    server.call("POST", "/v1/accounts", json!({ "name": "team" })).await;
    let headers = [("authorization", &*format!("Bearer {}", server.token())), ("x-wakegate-account", "team")];
    let as_team = async |method, path: &str, body: Value| {
        crate::support::Client::plain(&server.api_origin).await.call(method, path, &headers, body.to_string()).await
    };
    let id = docker(&["image", "inspect", "-f", "{{.Id}}", &image]).await;
    for name in [&image, &id, &id[7..19], "rig-bare"] {
        assert!(as_team("POST", "/v1/sandboxes", json!({ "image": name })).await.status >= 400, "{name}");
    }
    let project = server.call("POST", "/v1/projects", json!({ "name": "p" })).await.json()["id"].take();
    let token = server.call("POST", "/v1/tokens", json!({ "project_id": project })).await.json()["token"].take();
    let as_project = server.call_as(token.as_str().unwrap(), "POST", "/v1/sandboxes", json!({ "image": image })).await;
    as_project.assert_error(400, "credentials");
    as_team("PUT", &format!("/v1/registries/{address}"), json!({ "username": "team", "password": "registry-secret" }))
        .await
        .ok();
    for name in [&image, "rig-user", "rig-app"] {
        let made = as_team("POST", "/v1/sandboxes", json!({ "image": name })).await;
        assert_eq!(made.status, 201, "{}", made.text());
        as_team(
            "POST",
            &format!("/v1/sandboxes/{}/destroy", made.json()["sandbox"]["id"].as_str().unwrap()),
            json!({}),
        )
        .await;
    }
    as_team("DELETE", &format!("/v1/registries/{address}"), json!({})).await;
    as_team("POST", "/v1/sandboxes", json!({ "image": image })).await.assert_error(400, "credentials");
    assert!(!server.has_stored("registry-secret"));
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn a_copy_has_the_whole_root_and_every_volume_with_their_owners() {
    let server = Server::start(Driver::Docker);
    let preview = server.create(json!({ "image": "rig-volumes" })).await;
    let as_root =
        json!({ "cmd": "id -un; echo root > /etc/changed; echo volume > /data/f; chown 7:8 /data/f", "sudo": true });
    assert_eq!(preview.api("POST", "/exec", as_root).await.json()["stdout"], "root\n");
    assert_eq!(preview.sh("id -un; rm from-image; touch own").await, "app\n");
    preview.api("PUT", "/fs/file?path=/etc/passwd", json!("")).await.assert_error(400, "Permission denied");

    let fork = server.preview(preview.api("POST", "/fork", Value::Null).await.json());
    preview.api("PATCH", "", json!({ "memory_limit_mb": 200 })).await.ok();
    assert_eq!(
        docker(&["inspect", "-f", "{{.HostConfig.Memory}}", &preview.container()]).await,
        (200 << 20).to_string()
    );
    for copy in [&fork, &preview] {
        let seen = copy.sh("cat /etc/changed /data/f; stat -c %u:%g /data/f own .; ls").await;
        assert_eq!(seen, "root\nvolume\n7:8\n1000:1000\n1000:1000\nown\n");
    }
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn an_update_looks_a_tag_up_again_and_keeps_the_work_directory() {
    let (server, tag) = (Server::start(Driver::Docker), "rig-moving");
    docker(&["tag", "rig-app", tag]).await;
    let preview = server.create(json!({ "image": tag })).await;
    preview.sh("mkdir -p data/deep; echo kept > data/deep/f").await;
    assert_eq!(preview.get("/count").await.ok(), "1");
    preview.api("PATCH", "", json!({ "image": tag })).await.ok();
    assert_eq!(preview.get("/count").await.ok(), "2");
    preview.sh("touch /installed").await;
    preview.api("PATCH", "", json!({ "setup": "false" })).await.assert_error(422, "setup");
    preview.api("PATCH", "", json!({ "image": tag })).await.ok();
    preview.sh("test -e /installed").await;

    docker(&["tag", "rig-user", tag]).await;
    preview.api("PATCH", "", json!({ "image": tag })).await.ok();
    assert_eq!(preview.sh("id -un; echo more >> data/deep/f; cat data/deep/f").await, "app\nkept\nmore\n");
    preview.api("PATCH", "", json!({ "image": "rig-bare" })).await.assert_error(400, "test-app");
    assert_eq!((preview.get("/hello").await.ok(), preview.sh("id -un").await.as_str()), ("hello", "app\n"));
}
