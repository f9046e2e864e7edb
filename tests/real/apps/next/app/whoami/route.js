export function GET({ headers }) {
  return new Response(`${headers.get("x-forwarded-proto")}://${headers.get("host")}`);
}
