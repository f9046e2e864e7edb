"use client";
import { useActionState, useEffect, useState } from "react";
import { greet } from "./actions";

export default function Home() {
  const [greeting, action] = useActionState(greet, "");
  const [hydrated, setHydrated] = useState(false);
  useEffect(() => setHydrated(true), []);
  return (
    <form action={action}>
      <h1>Next</h1>
      <p>{hydrated && "hydrated"}</p>
      <input name="name" aria-label="Name" />
      <button>Greet</button>
      <p>{greeting}</p>
    </form>
  );
}
