document.querySelector("h1").textContent = "Bundled";
