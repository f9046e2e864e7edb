"use server";

export async function greet(_, form) {
  return `The server greets ${form.get("name")}`;
}
