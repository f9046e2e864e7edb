//! What every backend must do. A new driver adds one line to the macro below.

macro_rules! on_every_backend {
    ($($name:ident),* $(,)?) => {
        on_every_backend!(@ process, Process, [cfg(test)], $($name),*);
        on_every_backend!(@ docker, Docker, [ignore = "needs Docker; tests/real/run runs it"], $($name),*);
        on_every_backend!(@ unprivileged_docker, UnprivilegedDocker, [ignore = "needs Docker; tests/real/run runs it"], $($name),*);
    };
    (@ $module:ident, $driver:ident, $attribute:tt, $($name:ident),*) => {
        mod $module {
            $(
                #[tokio::test]
                #$attribute
                async fn $name() {
                    super::$name(super::Driver::$driver).await;
                }
            )*
        }
    };
}

mod files;
mod jobs;
mod lifecycle;
mod versions;
